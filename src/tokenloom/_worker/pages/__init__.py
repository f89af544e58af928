"""KV pages that enter or leave the pool: to and from a peer, host memory or a disk.

Every worker computes the same bits, so a page that does not come is computed instead.
"""
