"""The calls that control a running engine: pauses, memory, weights, adapters and profiles."""
