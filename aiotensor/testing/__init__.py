"""Tools for testing async tensor code without a GPU."""
