# The paper's config for COCO. Values that it does not specify are DINOSAUR's.
base: hosts/published
indicator:
  batch_size: 512
  epochs: 100
  optimizer: {name: sgd, lr: 0.001, weight_decay: 1.0e-5}
fusion:
  batch_size: 64
  steps: 500000
  num_slots: 7
  regions: {min_regions: 6}
