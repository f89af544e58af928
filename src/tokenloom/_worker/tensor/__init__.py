"""Tensor parallelism: the worker is rank 0, and other processes repeat its calls on their shares."""
