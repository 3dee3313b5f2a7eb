"""`--dry_run`: checking runs, and estimating their time and disk from a few steps on this machine."""
