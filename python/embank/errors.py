"""The errors of embank, sorted by the caller's next move."""

import builtins
from collections.abc import Callable
from typing import Any


class Error(Exception):
    """The base of every error that embank raises."""

    earlier: tuple["Error", ...] = ()
    """If this reports pushes that failed in the background: the error of each, oldest first."""


class InvalidArgumentError(Error, ValueError):
    """Fix the call. Nothing changed."""


class ConflictError(InvalidArgumentError):
    """Going back, or starting afresh, would spoil other work. Nothing changed."""


class NotFoundError(Error, KeyError):
    """There is no such table, dense parameter or checkpoint. Nothing changed."""

    # KeyError would show the message in quotes.
    __str__ = Exception.__str__


class StalePushError(Error):
    """Pull again and recompute. Nothing changed."""


class OutOfCapacityError(Error):
    """Free rows, memory or disk. Nothing changed."""


class _NoAnswerError(Error):
    applied: bool | None = False
    """False if nothing changed. None if that is unknown: call `resolve`, and do not push again."""

    _resolve: Callable[[], int | None] | None = None

    def resolve(self) -> int | None:
        """The version that the change took, or None, and then it will never be applied.

        Raises while the node is still out of reach, and may be called again.
        """
        if self._resolve is not None:
            return self._resolve()
        if self.applied is None:
            raise InvalidArgumentError(
                "this is about several pushes: resolve each error in .earlier"
                if self.earlier
                else "only the process that sent a change can resolve it"
            )
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"applied": self.applied}


class UnavailableError(_NoAnswerError):
    """The node is out of reach. Try later; for a change, look at `applied` first."""


class TimeoutError(_NoAnswerError, builtins.TimeoutError):
    """The call reached its deadline. Try later; for a change, look at `applied` first."""


class RolledBackError(Error):
    """The store went back to `version`: reload the rest of the model. The client works again."""

    version: int = 0


class CorruptCheckpointError(Error):
    """A checkpoint or the log is damaged, in the file that is named. Nothing changed."""


class UnauthorizedError(Error):
    """Give the right token, or the right `ca_file`. Nothing changed."""


# By the numbers of embank::ErrorKind.
_KINDS: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: NotFoundError,
    3: StalePushError,
    4: OutOfCapacityError,
    5: UnavailableError,
    6: TimeoutError,
    7: RolledBackError,
    9: CorruptCheckpointError,
    12: UnauthorizedError,
    14: ConflictError,
}


def _from_native(
    kind: int,
    message: bytes,
    version: int,
    in_doubt: bool,
    resolve: Callable[[], int | None] | None,
    earlier: list[Error],
) -> Error:
    error = _KINDS.get(kind, UnavailableError)(message.decode(errors="backslashreplace"))
    if earlier:
        error.earlier = tuple(earlier)
    if isinstance(error, RolledBackError):
        error.version = version
    if isinstance(error, _NoAnswerError) and in_doubt:
        error.applied = None
        error._resolve = resolve
    return error
