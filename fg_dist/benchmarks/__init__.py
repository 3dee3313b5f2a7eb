"""`fg-dist bench`, `bench-quality` and `bench-gpu`."""
