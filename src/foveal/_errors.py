"""Errors of foveal's own."""


class UnsupportedError(ValueError):
    """The backend named in a call cannot serve it, or an integration cannot honour an option. The message says why."""


class CompileError(RuntimeError):
    """The installed Triton could not build or load a kernel. Callers try the next backend."""


class CommandError(Exception):
    """A command cannot go on. `main` prints the message as one line on stderr and exits with status 1."""
