"""Drives the scheduler and the executor together, one step at a time."""
