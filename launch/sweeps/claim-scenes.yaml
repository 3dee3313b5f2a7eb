# The paper's claim on the generated scenes, sized for a CPU: every host, with and without the indicator.
# A pair differs only in `mode`. Neither side has the cluster teacher or the warm start.
# First run: python launch/vqvae.py --preset demo --out runs/vqvae-scenes
out: runs/claim-scenes
settings:
  preset: demo
  fusion: {cluster_teacher: 0, num_slots: 6, regions.min_regions: 5}
  slot_diffusion.autoencoder: runs/vqvae-scenes
  lsd: {autoencoder: runs/vqvae-scenes, size: 32}
  eval_every: 0
grid:
  model:
    dinosaur: {host: dinosaur, fusion.optimizer.lr: 0.0005}  # The preset's rate needs the cluster teacher.
    slot_attention: {host: slot_attention}
    slot_diffusion: {host: slot_diffusion}
    slate: {host: slate}
    spot: {host: spot}
    slash: {host: slash}
    lsd: {host: lsd}
  mode: [none, features]
  fusion.seed: [0, 1, 2]  # The seeds share one indicator.
