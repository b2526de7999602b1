"""The one training step, loop and checkpoint path that all methods share."""
