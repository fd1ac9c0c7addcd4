"""Watching a process: metrics, OpenTelemetry's traces, and debug mode."""
