"""Selecting the fastest implementation that a check on this GPU has shown to be correct."""
