"""Shared utilities: errors, files, locks, console output and communication between ranks."""
