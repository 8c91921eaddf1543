models:
  - model: net.py:Net
    input: [1x6:int64, 1x6:int64]
    baseline: net.json
