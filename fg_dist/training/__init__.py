"""Training: each stage's config, data and losses, and the loop that runs a stage."""
