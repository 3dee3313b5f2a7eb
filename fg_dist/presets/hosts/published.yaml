# Each host's published config for COCO. The section that `--host` selects overrides `fusion`.
slot_attention:
  # The published 4e-4 decays from step 0, and reaches this value at the end of the warm-up.
  steps: 500000
  optimizer: {lr: 3.73e-4, clip_norm: 0}
  slot_attention: {convention: keras}
  view: {resize: bilinear}
slash:
  steps: null
  epochs: 800
  batch_size: 256
  micro_batch_size: 64
  optimizer: {lr: 3.73e-4, warmup_steps: 1000000, warmup_share: 0.02, half_life_share: 0.2, clip_norm: 2}
  view: {resize: bilinear}
slate:
  steps: 250000
  micro_batch_size: 64
  optimizer: {lr: 3.0e-4, warmup_steps: 30000, half_life: 250000}
  view: {resize: bilinear}
spot:
  steps: null
  epochs: 50
  optimizer: {lr: 4.0e-4, final_lr: 4.0e-7, warmup_steps: 9240, decay: cosine, clip_norm: 0.3, clip_by: max}
  view: {resize: bilinear}
# With `--teacher` too.
spot_stage_2:
  spot: {start: learned, tuned_blocks: 4}
# For launch/vqvae.py.
vqvae:
  epochs: 100
  micro_batch_size: 32
  optimizer: {lr: 1.0e-3, warmup_steps: 1000000, warmup_share: 0.05, decay: cosine, clip_norm: 0}
  view: {resize: bilinear}
slot_diffusion:
  backbone: {name: vit_small_patch8_224.dino}
  steps: null
  epochs: 100
  micro_batch_size: 32
  optimizer: {lr: 1.0e-4, warmup_steps: 1000000, warmup_share: 0.05, decay: cosine, clip_norm: 0.05}
  view: {resize: bilinear}
lsd:
  image_size: 256
  steps: 200000
  batch_size: 128
  micro_batch_size: 32
  optimizer: {lr: 1.0e-4, weight_decay: 0.01, warmup_steps: 0, decay: none}
  view: {resize: bilinear, crop: centre, flip: false}
# With `--lsd.stable true` too.
stable_lsd:
  backbone: {name: vit_base_patch14_dinov2.lvd142m}
  image_size: 448
  steps: 500000
  optimizer: {lr: 2.0e-5}
  view: {flip: true}
  lsd: {slot_width: 768, num_iterations: 5}
# This host is not from a paper, so it has no published config.
clusters:
  steps: 700
  optimizer: {lr: 0.002, warmup_steps: 20, decay: cosine}
  view: {resize: bilinear, crop: centre}
  masks: slot
# Nor is this one.
instances:
  steps: 8000
  optimizer: {lr: 0.0025, weight_decay: 0.05, warmup_steps: 100, decay: cosine}
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  mode: none
  num_slots: 32
  instances: {test_size: 448}
