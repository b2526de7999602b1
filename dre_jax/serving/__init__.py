"""A model for people without Python: a service, and a site that predicts in the browser."""
