"""A run's folder and its stages, and one file for each job on it."""
