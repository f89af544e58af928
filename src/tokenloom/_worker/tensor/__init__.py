"""Tensor parallelism: the worker is shard 0, and other processes repeat its calls on their shares."""
