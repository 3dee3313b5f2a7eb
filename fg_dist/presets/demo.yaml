# Minutes on two CPU cores, for the built-in scenes. Too short for real images: use `small`.
base: hosts/small
indicator:
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  image_size: 168
  batch_size: 8
  steps: 100
  log_every: 10
  optimizer: {name: adam, lr: 0.0003, warmup_steps: 10, decay: cosine}
  views: {size: 84, area: [0.3, 1.0]}
  head: {projector_width: 256, width: 128, slot_width: 128, slot_hidden_width: 256}
  loss: {prototype_width: 128, teacher_momentum: 0.9}
fusion:
  host: clusters
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  image_size: 168
  batch_size: 8
  steps: 1800
  optimizer: {lr: 0.002, warmup_steps: 100, decay: cosine}
  cache_gib: 1
  num_slots: 5
  regions: {min_regions: 4}
  view: {resize: bilinear}
  cluster_teacher: auto
  dinosaur:
    slot_width: 64
    slot_hidden_width: 128
    start: learned
    decoder: mlp
    mlp_width: 128
    mlp_depth: 2
    mlp_init: kaiming
    normalise_target: true
clusters:
  steps: 300
  optimizer: {warmup_steps: 20}
  view: {flip: false}
  num_slots: 6
  masks: slot
  clusters: {test_size: 280, colour: 20, slot_width: 128, slot_hidden_width: 256}
