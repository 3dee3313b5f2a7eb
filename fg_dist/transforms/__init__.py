"""Decoding, cropping and augmenting a model's input images."""
