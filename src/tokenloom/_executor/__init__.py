"""Turns a planned step into tokens: batch layout, logit edits, sampling, logprobs and hidden states."""
