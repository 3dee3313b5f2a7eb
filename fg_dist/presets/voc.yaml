# The paper's config for PASCAL VOC. Values that it does not specify are DINOSAUR's.
base: hosts/published
indicator:
  batch_size: 512
  epochs: 100
  optimizer: {name: sgd, lr: 0.001, weight_decay: 1.0e-5}
fusion:
  batch_size: 64
  steps: 300000
  num_slots: 6
  regions: {min_regions: 5}
  view: {crop: random}
  dinosaur: {num_heads: 4}
slate:
  steps: 400000
  slate: {cooling: 0.075}
spot:
  epochs: 560
  optimizer: {warmup_steps: 9900}
vqvae:
  epochs: 800
  view: {crop: random}
slot_diffusion:
  epochs: 500
  slot_diffusion: {slot_width: 192}
