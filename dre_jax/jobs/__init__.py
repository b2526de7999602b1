"""One file for each thing that a user can ask for, from Python or the command line."""
