"""Memory for tensors on their way somewhere.

memory    leases, the cache of host buffers, and pinned staging
packing   copying tensors into flat buffers
borrowed  reading a tensor later, in place of copying it now
transfer  `to`, which moves a value between devices
"""
