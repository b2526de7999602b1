"""Making the most of twenty minutes on a borrowed card. docs/gpu.md describes it."""
