"""Labelling photos: which to ask for, the table of decisions, and the page."""
