"""Public data sets: one file for each, and their download."""
