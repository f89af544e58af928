"""Model families, each written once against the op interface, and the checkpoints they come from."""
