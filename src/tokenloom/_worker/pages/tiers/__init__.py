"""Pages that the prefix cache keeps in host memory or on a disk."""
