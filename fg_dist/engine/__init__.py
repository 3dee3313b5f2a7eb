"""The trainer, with its checkpoints, schedules and logs. This package imports no model."""
