"""Safetensors checkpoints that come quantized: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4."""
