# The supplement's Tables 1 and 2, and the two-slot host, sized for a CPU.
out: runs/small-tables
settings:
  preset: small
  # The paper's host and kind of backbone, instead of the preset's.
  host: dinosaur
  backbone.name: vit_small_patch16_224.dino
  indicator: {steps: 600, views.size: 128, loss.warm_start: 0.125}
  fusion: {warm_start: auto}
  data: {train: shards/voc/trainaug, val: shards/voc/val}
  allow_collapsed_indicator: true  # An ablated indicator may collapse, and that is a result.
grid:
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
    # The fused model's mask count after `gate`
    seven-slots: {mode: none, num_slots: 7}
  seed: [0, 1, 2]
