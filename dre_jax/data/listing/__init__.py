"""Where a folder or a table has its images, labels and splits."""
