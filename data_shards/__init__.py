"""Images and their labels as WebDataset shards: `sources` → `writer` → `reader` → `stream`."""
