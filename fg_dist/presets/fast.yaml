# For a GPU: a twentieth of the paper's samples for the indicator, with the best values at small scale.
base: coco
indicator:
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  batch_size: 64
  epochs: 5
  least_steps: 600
  optimizer: {name: adam, lr: 0.0002, weight_decay: 0, warmup_steps: 500, warmup_share: 0.05, decay: cosine}
  views: {area: [0.3, 1.0]}
  loss: {teacher_momentum: 0.95, warm_start: 0.125}
fusion:
  host: clusters
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
  view: {resize: bilinear}
  cache_gib: auto
  cluster_teacher: auto
  dinosaur: {start: learned, normalise_target: true}
clusters:
  clusters: {test_size: 448}
# Overrides the published training length of every other host.
other_hosts:
  steps: null
  epochs: 20
  least_steps: 3500
  batch_size: 64
  optimizer: {warmup_share: 0.05, decay: cosine}
vqvae:
  epochs: 5
  least_steps: 1000
