"""Weights that a trainer broadcasts over a torch.distributed group."""
