"""Which examples belong together, and the splits and folds that respect that."""
