"""The networks that are trained and exported, independent of the training code."""
