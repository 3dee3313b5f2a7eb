"""Scoring masks as the papers do, and drawing them."""
