# The paper's config for MOVi-C. Values that it does not specify are DINOSAUR's.
base: hosts/published
indicator:
  batch_size: 512
  epochs: 100
  optimizer: {name: sgd, lr: 0.001, weight_decay: 1.0e-5}
fusion:
  batch_size: 64
  steps: 500000
  num_slots: 11
  regions: {min_regions: 10}
  view: {flip: false}
  dinosaur: {slot_width: 128, num_heads: 4, mlp_width: 1024}
slate:
  steps: 200000
  slate: {cooling: 0.15, num_heads: 4}
spot:
  epochs: 65
  optimizer: {lr: 2.0e-4, final_lr: 4.0e-5, warmup_steps: 9583}
  view: {resize: pillow_bicubic}
spot_stage_2:
  epochs: 30
  optimizer: {final_lr: 1.5e-4}
