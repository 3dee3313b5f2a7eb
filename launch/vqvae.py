"""Train the VQ-VAE that the SlotDiffusion host needs.

accelerate launch launch/vqvae.py --preset small --data.train SHARDS --out RUN
"""

from fg_dist.cli import train

if __name__ == "__main__":
    train("vqvae")
