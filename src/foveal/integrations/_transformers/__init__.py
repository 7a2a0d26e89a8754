"""The mask function and the attention function that transformers calls."""

NAME = "foveal"
"""The value of `attn_implementation`."""
