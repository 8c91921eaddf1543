description: DenseNet-121 (Huang et al., 2017)
input: 1x3x224x224
num_classes: 1000
stem:
  - {block: conv, channels: 64, kernel: 7, stride: 2}
  - {block: max_pool, kernel: 3, stride: 2, padding: 1}
stages:
  - {block: dense, growth: 32, repeat: 6}
  - transition
  - {block: dense, growth: 32, repeat: 12}
  - transition
  - {block: dense, growth: 32, repeat: 24}
  - transition
  - {block: dense, growth: 32, repeat: 16}
head: [norm, global_pool, classifier]
