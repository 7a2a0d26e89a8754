"""Exporting kernels to C: what a launch works out in Python becomes the conditions and checks of a launcher."""
