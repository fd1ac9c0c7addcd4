"""Supervised worker processes.

`pool` routes calls, a `supervisor` keeps each index filled with a `process`, which runs `worker`,
and a `handle` calls one of them. The other modules send a script's own code and globals to the
workers: start at `pickling`.
"""
