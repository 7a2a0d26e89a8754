"""Morphological attention: its embedding, and soft dilation and erosion."""
