"""Reports, for the terminal and as pages."""
