"""From the workers' tokens to the text that a caller reads."""
