"""Sweeps of runs, and reports on them."""
