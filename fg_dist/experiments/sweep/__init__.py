"""`fg-dist sweep`: `spec` → `grid` → `checks` → `local` or `slurm`, with `status` for the remaining runs."""
