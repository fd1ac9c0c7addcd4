"""Awaitable collectives on torch.distributed."""
