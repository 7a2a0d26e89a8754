"""Attention: patterns, their plans, the kernels that walk those, and the operators on top."""
