"""Text in, text out: everything between an API and a worker."""
