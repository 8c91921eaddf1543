description: Pre-activation ResNet-50 (He et al., 2016)
input: 1x3x224x224
num_classes: 1000
stem:
  - {block: conv, channels: 64, kernel: 7, stride: 2, bias: false, norm: none, activation: none}
  - {block: max_pool, kernel: 3, stride: 2, padding: 1}
stages:
  - {block: preact_bottleneck, channels: 256, repeat: 3}
  - {block: preact_bottleneck, channels: 512, repeat: 4, stride: 2}
  - {block: preact_bottleneck, channels: 1024, repeat: 6, stride: 2}
  - {block: preact_bottleneck, channels: 2048, repeat: 3, stride: 2}
head: [norm, global_pool, classifier]
