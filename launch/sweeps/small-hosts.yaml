# Every host with and without fusion, sized for a CPU. Each run is also scored with region combination.
# First train the VQ-VAE with launch/vqvae.py.
out: runs/small-hosts
settings:
  preset: small
  data: {train: shards/voc/trainaug, val: shards/voc/val}
  slot_diffusion.autoencoder: runs/vqvae-small
grid:
  model:
    slot_attention: {host: slot_attention, mode: none}
    slot_attention-fused: {host: slot_attention}
    slash: {host: slash, mode: none}
    slash-fused: {host: slash}
    slate: {host: slate, mode: none}
    slate-fused: {host: slate}
    dinosaur: {host: dinosaur, mode: none}
    dinosaur-fused: {host: dinosaur}
    lsd: {host: lsd, mode: none}
    lsd-fused: {host: lsd}
    slot_diffusion: {host: slot_diffusion, mode: none}
    slot_diffusion-fused: {host: slot_diffusion}
    spot-1: {host: spot, mode: none}
    spot: {host: spot, mode: none, teacher: spot-1}
    spot-fused: {host: spot, teacher: spot-1, init_from: spot}
  seed: [0, 1, 2]
