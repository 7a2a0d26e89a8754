"""Drawing with Matplotlib. Colours are explicit, so that a user's style cannot hide one of them."""

INK, MUTED, PAPER, UNUSED, CELL = "#1f2937", "#8a95a5", "#ffffff", "#eef1f5", "#a9c8ee"
