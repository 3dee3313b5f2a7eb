# Every part of a sweep, on the built-in scenes. Far too short to learn from.
out: runs/scenes
settings:
  preset: demo
  indicator: {steps: 20}
  fusion: {steps: 50}
  allow_collapsed_indicator: true  # An ablated indicator may collapse, and that is a result.
grid:
  model:
    fused: {}
    no-stuff: {loss.stuff: 0}
    into-slots: {mode: slots}
    host-alone: {mode: none}
  seed: [0]
