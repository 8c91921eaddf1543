description: Network in Network, as in Dive into Deep Learning
input: 1x3x224x224
num_classes: 1000
norm: none
stages:
  - - {block: nin, channels: 96, kernel: 11, stride: 4, padding: 0}
    - {block: max_pool, kernel: 3, stride: 2}
  - - {block: nin, channels: 256, kernel: 5}
    - {block: max_pool, kernel: 3, stride: 2}
  - - {block: nin, channels: 384}
    - {block: max_pool, kernel: 3, stride: 2}
head:
  - dropout
  - {block: nin, channels: num_classes}
  - global_pool
