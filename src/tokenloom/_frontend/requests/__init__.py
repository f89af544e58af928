"""From a caller's request to the sequences that workers run: defaults, limits and validation."""
