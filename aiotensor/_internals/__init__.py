"""Private calls into torch, CuPy, asyncio and libc."""
