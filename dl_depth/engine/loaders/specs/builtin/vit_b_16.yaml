description: Vision Transformer B/16 (Dosovitskiy et al., 2021)
input: 1x3x224x224
num_classes: 1000
activation: gelu
stem:
  - {block: patches, channels: 768, kernel: 16}
stages:
  - {block: transformer, heads: 12, width: 3072, repeat: 12}
head: [norm, class_token, classifier]
