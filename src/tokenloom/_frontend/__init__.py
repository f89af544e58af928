"""Text in, text out: everything between a front door and a worker."""
