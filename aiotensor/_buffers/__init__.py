"""Memory for values on their way: packing, leases, pinned staging, and moves between devices."""
