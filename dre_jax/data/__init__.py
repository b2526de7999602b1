"""Data sets: one file per source, splitting, preprocessing and augmentation."""
