"""Integer expressions, and what an arrangement does to indices. Nothing here knows Triton."""
