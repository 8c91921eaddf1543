description: ResNet-152 (He et al., 2016)
input: 1x3x224x224
num_classes: 1000
stem:
  - {block: conv, channels: 64, kernel: 7, stride: 2}
  - {block: max_pool, kernel: 3, stride: 2, padding: 1}
stages:
  - {block: bottleneck, channels: 256, repeat: 3}
  - {block: bottleneck, channels: 512, repeat: 8, stride: 2}
  - {block: bottleneck, channels: 1024, repeat: 36, stride: 2}
  - {block: bottleneck, channels: 2048, repeat: 3, stride: 2}
head: [global_pool, classifier]
