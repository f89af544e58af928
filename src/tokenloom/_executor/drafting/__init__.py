"""Drafters guess the next tokens, so that one step of the target can check several."""
