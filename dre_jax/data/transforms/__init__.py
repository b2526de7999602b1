"""What is done to decoded images: preprocessing, augmentation and corruptions."""
