"""The HTTP service and the static site."""
