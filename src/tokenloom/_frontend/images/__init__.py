"""Images in the serving process: found, decoded, cut into tiles, and held for the worker."""
