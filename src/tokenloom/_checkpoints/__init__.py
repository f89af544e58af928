"""A model's source: its settings and its tensors, as files hold them."""
