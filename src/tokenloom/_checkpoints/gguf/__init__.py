"""GGUF files, presented as the transformers checkpoints that llama.cpp converted them from."""
