"""`fg-dist doctor`: whether a machine or a cluster is ready to train, and what to do if it is not."""
