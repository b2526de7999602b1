"""The trained ensemble: prediction and its file."""
