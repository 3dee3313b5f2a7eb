# The supplement's Tables 1 and 2, and the two-slot host, at the paper's scale.
out: runs/paper-tables
settings:
  allow_collapsed_indicator: true  # An ablated indicator may collapse, and that is a result.
grid:
  data:
    voc: {preset: voc, data: {train: shards/voc/trainaug, val: shards/voc/val}}
    coco: {preset: coco, data: {train: shards/coco/train, val: shards/coco/val}}
  model:
    # Table 1
    no-indicator: {mode: none}
    random: {indicator: {steps: 1, optimizer.lr: 0}}
    vit: {vit_indicator: true}
    trained: {}
    # Table 2
    pixel: {loss: {stuff: 0, sep: 0, warm_start: 0}}
    pixel+stuff: {loss: {sep: 0, warm_start: 0}}
    pixel+sep: {loss: {stuff: 0, warm_start: 0}}
    pixel+stuff+sep: {loss: {warm_start: 0}}
    # Figure 3
    two-slots: {mode: none, num_slots: 2}
  seed: [0, 1, 2]
slurm:
  time: 4:00:00
  indicator: {nodes: 2, gres: "gpu:4", cpus-per-task: 64, mem: 128G}
  fusion: {gres: "gpu:1", cpus-per-task: 16}
