"""Finding tensors in values."""
