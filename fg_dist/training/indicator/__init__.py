"""Stage one: the foreground indicator, learned from two views of each image."""
