"""The config: its schema, its checks, and reading it from files and flags."""
