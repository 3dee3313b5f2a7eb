"""Improving a trained model's masks at test time, without labels."""

DEFAULT_REFINEMENT = "gate+merge+edges"
