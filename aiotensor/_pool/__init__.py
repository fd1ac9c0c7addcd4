"""Supervised worker processes.

`pool` routes calls, and `worker_set` resizes and reloads. A `supervisor` keeps each index filled
with a `worker_process`, whose `process` runs `worker` and its `health`. A `handle` calls one, and a
`channel` carries the rest, such as `logs`. The other modules send a script's own code and globals
to the workers: start at `pickling`.
"""
