"""People's own data: folders, tables, arrays and image files."""
