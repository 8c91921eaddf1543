description: ResNet-56 for CIFAR, with projection shortcuts
input: 1x3x32x32
num_classes: 10
stem:
  - {block: conv, channels: 16}
stages:
  - {block: basic, channels: 16, repeat: 9}
  - {block: basic, channels: 32, repeat: 9, stride: 2}
  - {block: basic, channels: 64, repeat: 9, stride: 2}
head: [global_pool, classifier]
