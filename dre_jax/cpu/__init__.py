"""Faster training on CPUs: compiled convolutions that skip masked weights."""
