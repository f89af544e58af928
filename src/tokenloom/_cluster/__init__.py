"""Starts workers, talks to them and notices when they end."""
