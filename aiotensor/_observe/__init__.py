"""Figures, traces and debug mode. The floors above report here, so nothing imports upward."""
