"""Metrics, traces and debug mode."""
