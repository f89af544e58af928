"""Starts an engine, for every front door."""
