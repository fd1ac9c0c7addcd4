"""Futures, and what makes, completes and consumes them."""
