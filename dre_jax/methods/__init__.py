"""Training methods: one file per family, and one entry each in `table`."""
