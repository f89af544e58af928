"""Starts workers, divides requests between them, and carries on when one of them ends."""
