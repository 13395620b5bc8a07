"""What a look measures."""
