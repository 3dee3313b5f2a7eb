# Every host with and without fusion, at the paper's scale. Each run is also scored with region combination.
# First train each data set's VQ-VAE with launch/vqvae.py.
out: runs/paper-hosts
settings:
  backbone.name: vit_base_patch16_224.dino
grid:
  data:
    voc:
      preset: voc
      data: {train: shards/voc/trainaug, val: shards/voc/val}
      slot_diffusion.autoencoder: runs/vqvae-voc
    coco:
      preset: coco
      data: {train: shards/coco/train, val: shards/coco/val}
      slot_diffusion.autoencoder: runs/vqvae-coco
    movi_c:
      preset: movi_c
      data: {train: shards/movi_c/train, val: shards/movi_c/val}
      slot_diffusion.autoencoder: runs/vqvae-movi_c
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
slurm:
  time: 4:00:00
  indicator: {nodes: 2, gres: "gpu:4", cpus-per-task: 64, mem: 128G}
  fusion: {gres: "gpu:1", cpus-per-task: 16}
