"""The backends of the block-sparse operators."""
