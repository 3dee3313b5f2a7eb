"""Checking a machine, and estimating a run's cost."""
