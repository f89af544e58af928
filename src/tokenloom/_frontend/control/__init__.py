"""The operations that steer an engine: pauses, memory, weights, adapters and profiles."""
