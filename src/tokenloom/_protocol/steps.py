"""A step as the scheduler plans it and the executor runs it, in plain tuples, which are cheap to make."""

PageCopy = tuple[int, int]
"""Source and target."""

Chunk = tuple[int, list[int], int, list[int]]
"""A sequence's id, its tokens in this step, the position of the first, and its pages."""
