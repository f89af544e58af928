"""Starts an engine, for the server and `Engine`."""
