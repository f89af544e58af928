"""Triton kernels, each beside the function that launches it.

A row's bits never depend on its neighbours: no sum is split by the size of the step, and nothing is atomic.
"""
