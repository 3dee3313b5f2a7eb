# SPOT's two stages on VOC, and then the indicator fused into the second.
out: runs/spot
settings:
  preset: voc
  host: spot
  data: {train: shards/voc/trainaug, val: shards/voc/val}
grid:
  model:
    stage-1: {mode: none}
    stage-2: {mode: none, teacher: stage-1}
    fused: {teacher: stage-1, init_from: stage-2}
  seed: [0]
