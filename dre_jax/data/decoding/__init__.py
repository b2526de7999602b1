"""From files, arrays and PIL images to uint8 pixels of one shape."""
