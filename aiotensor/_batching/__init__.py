"""Merging concurrent calls into batches."""
