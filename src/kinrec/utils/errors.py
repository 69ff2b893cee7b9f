"""kinrec's exception types, and helpers that validate arguments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral
from typing import Self


class KinrecError(ValueError):
    """An error that the caller can correct. The message says how."""

    #: The name of the invalid argument, if the error concerns one.
    argument: str | None = None

    def with_argument(self, argument: str) -> Self:
        """Set `argument` unless it is set already, and return this error."""
        self.argument = self.argument or argument
        return self


class ModelFileError(KinrecError):
    """A model file is missing, damaged, or from a newer kinrec."""


class DivergenceError(KinrecError):
    """Training produced no weights with finite scores."""


class MissingExtraError(KinrecError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block into a MissingExtraError that gives the install command of `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"This needs {error.name}, from the {extra} extra: pip install 'kinrec[{extra}]'"
        raise MissingExtraError(message) from error


@contextmanager
def attach_argument_name(argument: str) -> Iterator[None]:
    """Set `argument` on a KinrecError that the block raises, unless an inner block has set it."""
    try:
        yield
    except KinrecError as error:
        error.with_argument(argument)
        raise


def check_count(name: str, value: object) -> int:
    """Return `value` as an int, or raise KinrecError unless it is a positive integer."""
    if not isinstance(value, Integral) or value < 1:
        raise KinrecError(f"{name} must be a positive integer, got {value!r}.")
    return int(value)


def check_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise KinrecError(f"seed must be an integer from 0 to 2^63 - 1, got {seed!r}.")
    return int(seed)


def build_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> KinrecError:
    """Build the error for a `name` that is not in `choices`, with the closest match. `kind` is such as "domain"."""
    choices = list(choices)
    suggestion = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, choices, n=1))
    return KinrecError(f"There is no {kind} {name!r}.{suggestion} Choose from: {', '.join(choices) or '(none)'}.")
