"""Attention over tokens that are spread across the ranks of a `torch.distributed` process group."""

from ._attention import attention

__all__ = ["attention"]
