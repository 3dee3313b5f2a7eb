# Sized for two CPU cores: DINOv2 ViT-S/14, narrow heads and short schedules.
base: hosts/small
indicator:
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  batch_size: 8
  steps: 300
  log_every: 10
  checkpoint_every: 100
  optimizer: {name: adam, lr: 0.0002, warmup_steps: 20, decay: cosine}
  views: {size: 112, area: [0.3, 1.0]}
  head: {projector_width: 256, width: 128, slot_width: 128, slot_hidden_width: 256}
  loss: {prototype_width: 128, teacher_momentum: 0.95}
fusion:
  host: clusters
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  batch_size: 8
  steps: 3500
  optimizer: {lr: 0.002, warmup_steps: 200, decay: cosine}
  cache_gib: 8
  num_slots: 6
  regions: {min_regions: 5}
  view: {resize: bilinear}
  cluster_teacher: auto
  dinosaur:
    slot_width: 128
    slot_hidden_width: 256
    start: learned
    decoder: mlp
    mlp_width: 192
    mlp_depth: 2
    mlp_init: kaiming
    normalise_target: true
clusters:
  steps: 700
  checkpoint_every: 350
  optimizer: {warmup_steps: 20}
  # Flips would double the number of forward passes of the frozen ViT.
  view: {flip: false}
  masks: slot
  clusters: {test_size: 448}
