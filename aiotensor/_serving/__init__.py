"""Batching, worker pools and metrics."""
