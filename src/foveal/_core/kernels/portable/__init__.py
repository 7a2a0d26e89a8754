"""Triton kernels for any GPU that Triton supports, in float16, bfloat16 and float32, with any strides.

Each kernel has two forms, chosen by cost: tiled, and gathered for small windows.
"""
