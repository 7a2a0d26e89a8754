"""From a lowered kernel to the Triton source of one of its variants."""
