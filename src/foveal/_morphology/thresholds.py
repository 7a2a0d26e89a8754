"""What both forms of morphological attention's embedding share."""

SMALL_GATE = 1 / 16
"""A gate below this multiplies the key and not the query. Backward divides the key's gradient by the query's factor,
and in float16 a small one would have made that gradient underflow."""

NEAR_CUBE = 2.0
"""A baseline takes a channel's rounding only while `|2 * phi - 1|` is below this. The identity goes further, and there
a token's product with itself may be rounded far more than that with any other."""

SATURATED = 0.9
"""Above this `|2 * phi - 1|`, a key's channels are rounded together, so that their errors cancel in a score."""
