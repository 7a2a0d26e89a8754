"""The switches of `blksprs.utils`, and the generation that is installed."""

from __future__ import annotations

import threading


class _Switches(threading.local):
    """The class holds the values of threads that have set none."""

    validates = True
    makes_contiguous = True


class _Generation:
    is_newest = True
    """Whether it is 2.6, which refuses more than the others and stores some results differently."""


switches, generation = _Switches(), _Generation()


def disable_validation() -> None:
    """In this thread, skip the checks that read a tensor's values, and those of `utils.validation`."""
    switches.validates = False


def enable_validation() -> None:
    switches.validates = True


def disable_validation_everywhere() -> None:
    """In every thread, skip the checks that read a tensor's values, and those of `utils.validation`."""
    _Switches.validates = switches.validates = False


def disable_contiguous() -> None:
    """In this thread, have `ensure_contiguous` copy nothing. Operations take any strides either way."""
    switches.makes_contiguous = False


def enable_contiguous() -> None:
    switches.makes_contiguous = True
