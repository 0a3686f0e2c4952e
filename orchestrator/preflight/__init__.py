"""What is refused before any training."""
