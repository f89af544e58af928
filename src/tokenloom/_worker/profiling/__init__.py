"""Records steps as traces for Perfetto."""
