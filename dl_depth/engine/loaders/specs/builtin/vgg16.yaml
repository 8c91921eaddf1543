description: VGG-16 (Simonyan and Zisserman, 2015)
input: 1x3x224x224
num_classes: 1000
norm: none
stages:
  - {block: vgg, channels: 64, repeat: 2}
  - {block: vgg, channels: 128, repeat: 2}
  - {block: vgg, channels: 256, repeat: 3}
  - {block: vgg, channels: 512, repeat: 3}
  - {block: vgg, channels: 512, repeat: 3}
head:
  - {block: adaptive_pool, size: 7}
  - {block: linear, channels: 4096}
  - dropout
  - {block: linear, channels: 4096}
  - dropout
  - classifier
