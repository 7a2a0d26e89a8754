"""The error that commands raise for their user."""


class CommandError(Exception):
    """A command cannot go on. `main` prints the message as one line on stderr and exits with status 1."""
