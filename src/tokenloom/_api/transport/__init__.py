"""Carries the handlers over HTTP: connections, ASGI and query strings."""
