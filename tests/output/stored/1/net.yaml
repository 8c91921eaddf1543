input: 1x3x8x8
num_classes: 2
norm: none
stem: {block: conv, channels: 2}
stages: [{block: basic, channels: 2}]
head: [global_pool, classifier]
