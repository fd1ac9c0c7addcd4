"""Task-local torch state."""
