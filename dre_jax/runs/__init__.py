"""A run in order: `planning`, then `stages` (training, `scoring`, `outputs`), in its `folder`."""
