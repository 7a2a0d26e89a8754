"""Compiling kernels, launching them, and the device memory that launches read. It knows nothing of attention."""
