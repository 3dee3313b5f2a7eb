# Each host, sized for a CPU. The section that `--host` selects overrides `fusion`.
slot_attention:
  steps: 4000
  slot_attention: &broadcast
    {size: 32, width: 16, kernel_size: 3, slot_width: 32, slot_hidden_width: 64, start: learned, decoder_width: 16}
slash:
  steps: 6000
  slash: *broadcast
slate:
  steps: 5000
  optimizer: {lr: 0.0004}
  slate:
    size: 48
    vocabulary: 128
    dvae_width: 24
    dvae_rate: 10
    cooling: 0.1
    width: 64
    num_iterations: 3
    start: learned
    depth: 1
    num_heads: 2
    dropout: 0
spot:
  steps: 1500
  spot:
    slot_width: 128
    slot_hidden_width: 256
    start: learned
    num_orders: 1
    depth: 1
    num_heads: 1
    normalise_target: true
# With `--teacher` too.
spot_stage_2:
  steps: 1000
  optimizer: {lr: 0.0005}
  spot: {tuned_blocks: 1}
# For launch/vqvae.py.
vqvae:
  image_size: 32
  batch_size: 8
  steps: 1000
  optimizer: {lr: 0.002, warmup_steps: 50, decay: cosine}
  view: {resize: bilinear}
  widths: [16, 32]
  depth: 1
  num_groups: 4
  num_codes: 512
  perceptual: 0
slot_diffusion:
  steps: 1500
  optimizer: {lr: 0.0005}
  slot_diffusion: {size: 32, slot_width: 64, widths: [16, 32], depth: 1, head_width: 16, num_groups: 4, dropout: 0}
lsd:
  steps: 3000
  optimizer: {lr: 0.0005}
  lsd:
    autoencoder: stabilityai/sd-vae-ft-mse
    size: 64
    slot_width: 64
    start: learned
    encoder_widths: [16]
    encoder_groups: 4
    widths: [32, 32]
    depth: 1
    num_heads: 2
    num_groups: 4
dinosaur:
  masks: slot
instances:
  steps: 2500
  batch_size: 4
  scenes_per_image: 2
  checkpoint_every: 500
  optimizer: {lr: 0.0025, weight_decay: 0.05, warmup_steps: 40}
  mode: none
  num_slots: 32
  instances: {test_size: 448}
