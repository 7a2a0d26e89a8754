"""The backends of dilation, and the embedding's kernels."""
