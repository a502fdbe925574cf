"""The errors that end a command with a message instead of a traceback."""


class InputError(Exception):
    """A mistake in the user's input or set-up. The message names the cause and the remedy."""


class RunError(Exception):
    """A run cannot go on safely. Its last checkpoint is intact."""
