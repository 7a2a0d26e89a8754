"""Planning: which boxes of keys each box of queries visits, and which box shapes and kernels cost least."""
