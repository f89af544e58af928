"""Decides what each step computes and which KV pages it uses. Integers only; the clock is passed in."""
