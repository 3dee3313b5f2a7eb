# The paper's claim on VOC, sized for a CPU: DINOSAUR and both stages of SPOT, with and without the indicator.
# A pair differs only in `mode`. Neither side has the cluster teacher or the warm start.
out: runs/claim-voc
settings:
  preset: small
  backbone.name: vit_small_patch16_224.dino
  indicator: {steps: 600, views.size: 128, loss.warm_start: 0.125}
  fusion: {cluster_teacher: 0, optimizer.warmup_steps: 100}
  data: {train: shards/voc/trainaug, val: shards/voc/val}
  eval_every: 0
grid:
  model:
    dinosaur: {host: dinosaur, fusion.steps: 1500, mode: none}
    dinosaur-fused: {host: dinosaur, fusion.steps: 1500}
    spot-1: {host: spot, fusion.steps: 600, mode: none}
    spot-1-fused: {host: spot, fusion.steps: 600}
    spot-2: {host: spot, fusion.steps: 400, mode: none, teacher: spot-1}
    spot-2-fused: {host: spot, fusion.steps: 400, teacher: spot-1}
  fusion.seed: [0, 1, 2]  # The seeds share one indicator.
