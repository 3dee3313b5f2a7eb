# Data sets × hosts × losses × seeds, with the paper's config.
out: runs/losses
settings:
  allow_collapsed_indicator: true  # An ablated indicator may collapse, and that is a result.
grid:
  data:
    voc: {preset: voc, data: {train: shards/voc/trainaug, val: shards/voc/val}}
    coco: {preset: coco, data: {train: shards/coco/train, val: shards/coco/val}}
  host: [dinosaur]
  loss:
    all: {}
    no-stuff: {loss.stuff: 0}
    no-sep: {loss.sep: 0}
  seed: [0, 1, 2]
slurm:
  time: 4:00:00
  indicator: {nodes: 2, gres: "gpu:4", cpus-per-task: 64, mem: 128G}
  fusion: {gres: "gpu:1", cpus-per-task: 16}
