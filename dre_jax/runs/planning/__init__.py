"""From the user's fields and data to a plan, before any long work."""
