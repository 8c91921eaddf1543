description: Inception v1 with 5x5 branches (Szegedy et al., 2015)
input: 1x3x224x224
num_classes: 1000
norm: none
stem:
  - {block: conv, channels: 64, kernel: 7, stride: 2}
  - {block: max_pool, kernel: 3, stride: 2, padding: 1}
  - {block: conv, channels: 64, kernel: 1}
  - {block: conv, channels: 192}
  - {block: max_pool, kernel: 3, stride: 2, padding: 1}
stages:
  # branches: 1x1, 3x3 reduction, 3x3, 5x5 reduction, 5x5, projection after pooling
  - - {block: inception, branches: [64, 96, 128, 16, 32, 32]}
    - {block: inception, branches: [128, 128, 192, 32, 96, 64]}
    - {block: max_pool, kernel: 3, stride: 2, padding: 1}
  - - {block: inception, branches: [192, 96, 208, 16, 48, 64]}
    - {block: inception, branches: [160, 112, 224, 24, 64, 64]}
    - {block: inception, branches: [128, 128, 256, 24, 64, 64]}
    - {block: inception, branches: [112, 144, 288, 32, 64, 64]}
    - {block: inception, branches: [256, 160, 320, 32, 128, 128]}
    - {block: max_pool, kernel: 3, stride: 2, padding: 1}
  - - {block: inception, branches: [256, 160, 320, 32, 128, 128]}
    - {block: inception, branches: [384, 192, 384, 48, 128, 128]}
head: [global_pool, {block: dropout, rate: 0.4}, classifier]
