description: MobileNetV2 (Sandler et al., 2018)
input: 1x3x224x224
num_classes: 1000
activation: relu6
stem:
  - {block: conv, channels: 32, stride: 2}
stages:
  - {block: inverted_residual, channels: 16, expansion: 1}
  - {block: inverted_residual, channels: 24, repeat: 2, stride: 2}
  - {block: inverted_residual, channels: 32, repeat: 3, stride: 2}
  - {block: inverted_residual, channels: 64, repeat: 4, stride: 2}
  - {block: inverted_residual, channels: 96, repeat: 3}
  - {block: inverted_residual, channels: 160, repeat: 3, stride: 2}
  - {block: inverted_residual, channels: 320, repeat: 1}
head:
  - {block: conv, channels: 1280, kernel: 1}
  - global_pool
  - {block: dropout, rate: 0.2}
  - classifier
