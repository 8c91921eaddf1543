description: LeNet-5, as in Dive into Deep Learning
input: 1x1x28x28
num_classes: 10
norm: none
activation: sigmoid
stages:
  - [{block: conv, channels: 6, kernel: 5}, avg_pool]
  - [{block: conv, channels: 16, kernel: 5, padding: 0}, avg_pool]
head:
  - {block: linear, channels: 120}
  - {block: linear, channels: 84}
  - classifier
