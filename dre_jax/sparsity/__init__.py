"""Sparsity as a function on a parameter tree: masks, density per layer, counts."""
