# The `clusters` host on a CPU: ablations of the indicator and of training, and Table 2 with the warm start.
out: runs/small-clusters
settings:
  preset: small
  data: {train: shards/voc/trainaug, val: shards/voc/val}
  allow_collapsed_indicator: true  # An ablated indicator may collapse, and that is a result.
grid:
  model:
    default: {}
    no-indicator: {mode: none}
    untrained-host: {fusion: {steps: 1, optimizer.lr: 0}}
    pixel: {loss: {stuff: 0, sep: 0}}
    pixel+stuff: {loss: {sep: 0}}
    pixel+sep: {loss: {stuff: 0}}
  seed: [0, 1, 2]
