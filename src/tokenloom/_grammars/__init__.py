"""Grammars and schemas without a model, and the processes in which work on them can be stopped."""
