description: VGG-11 with batch norm
input: 1x3x224x224
num_classes: 1000
norm: batch
stages:
  - {block: vgg, channels: 64, repeat: 1}
  - {block: vgg, channels: 128, repeat: 1}
  - {block: vgg, channels: 256, repeat: 2}
  - {block: vgg, channels: 512, repeat: 2}
  - {block: vgg, channels: 512, repeat: 2}
head:
  - {block: adaptive_pool, size: 7}
  - {block: linear, channels: 4096}
  - dropout
  - {block: linear, channels: 4096}
  - dropout
  - classifier
