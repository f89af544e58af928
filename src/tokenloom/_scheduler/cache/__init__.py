"""The pages that hold what sequences have computed, and the prefixes that can be reused."""
