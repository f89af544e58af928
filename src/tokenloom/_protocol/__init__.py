"""Typed messages that every layer shares. Imports no other layer."""
