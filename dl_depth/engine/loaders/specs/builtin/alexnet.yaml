description: AlexNet, as in torchvision (Krizhevsky, 2014)
input: 1x3x224x224
num_classes: 1000
norm: none
stages:
  - - {block: conv, channels: 64, kernel: 11, stride: 4, padding: 2}
    - {block: max_pool, kernel: 3, stride: 2}
  - - {block: conv, channels: 192, kernel: 5}
    - {block: max_pool, kernel: 3, stride: 2}
  - - {block: conv, channels: 384}
    - {block: conv, channels: 256, repeat: 2}
    - {block: max_pool, kernel: 3, stride: 2}
head:
  - {block: adaptive_pool, size: 6}
  - dropout
  - {block: linear, channels: 4096}
  - dropout
  - {block: linear, channels: 4096}
  - classifier
