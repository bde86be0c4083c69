"""The errors for an invalid model and for invalid inputs."""

from graphkiln.compat.pickling import PublicError


class ModelError(PublicError, ValueError):
    """A model is damaged, breaks its format's rules, is past a limit, or uses something that graphkiln lacks."""


class InputError(PublicError, ValueError):
    """A call's inputs are not what the model takes."""


# What a value of the wrong type or length in a file leads to, wherever it is first used.
MALFORMED = ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError
