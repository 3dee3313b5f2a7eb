"""`fg-dist bench-gpu`: the tests, benchmarks and training runs that need a GPU, within one time limit."""
