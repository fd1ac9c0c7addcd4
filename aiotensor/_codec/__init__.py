"""Values to bytes and tensors, and back."""
