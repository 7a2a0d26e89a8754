"""Functions for applications in other modules to call. Their globals are not their callers'."""

from foveal.tile import language as lang

FACTOR = 3


def scaled(x):
    return lang.abs(x) * FACTOR


def application(x, out):
    out = scaled(x) + 1


def misspelt(x):
    return lang.no_such_function(x)  # Refused.
