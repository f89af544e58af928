"""The parts of models that turn an image into embeddings."""
