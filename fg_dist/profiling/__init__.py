"""Measuring training steps, for the dry run, the doctor and the benchmarks."""
