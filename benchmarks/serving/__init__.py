"""Serving a model on a GPU: `batched` beside hand-written servers."""
