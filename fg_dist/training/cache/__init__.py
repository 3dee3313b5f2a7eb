"""The cache of the frozen networks' outputs, on disk and in memory."""
