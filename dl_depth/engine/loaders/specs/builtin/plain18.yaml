description: ResNet-18 without shortcuts
input: 1x3x224x224
num_classes: 1000
shortcut: false
stem:
  - {block: conv, channels: 64, kernel: 7, stride: 2}
  - {block: max_pool, kernel: 3, stride: 2, padding: 1}
stages:
  - {block: basic, channels: 64, repeat: 2}
  - {block: basic, channels: 128, repeat: 2, stride: 2}
  - {block: basic, channels: 256, repeat: 2, stride: 2}
  - {block: basic, channels: 512, repeat: 2, stride: 2}
head: [global_pool, classifier]
