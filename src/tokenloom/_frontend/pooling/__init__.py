"""Requests that give numbers instead of text: embeddings, classes and scores."""
