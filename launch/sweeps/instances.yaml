# The `instances` host from scratch: an indicator, `clusters`, and two rounds of self-training.
# On a GPU, add `--set preset=fast`.
out: runs/instances
settings:
  preset: small
  data: {train: shards/voc/trainaug}
  eval_every: 0
grid:
  model:
    clusters: {}
    round-1: {host: instances, teacher: clusters, steps: 1000, scenes_per_image: 1}
    round-2: {host: instances, teacher: round-1, init_from: round-1}
