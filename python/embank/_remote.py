"""What it takes to connect again, and how its token is kept out of pickles."""

import multiprocessing.context
import os
import secrets
from dataclasses import astuple, dataclass, field, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from embank import _native
from embank.errors import UnauthorizedError

# The tokens that this process has been given, by addresses and then by a random name. A pickle
# holds only that name.
_tokens: dict[tuple[str, ...], dict[str, str]] = {}


def _name_token(addresses: tuple[str, ...], token: str) -> str:
    """Remembers the token as the latest for these addresses, and gives its name."""
    known = _tokens.get(addresses, {})
    name = next((name for name, each in known.items() if each == token), secrets.token_hex(8))
    _tokens[addresses] = {name: token} | known
    return name


@dataclass(frozen=True)
class Remote:
    """The arguments of `embank.connect`, kept to connect again after a fork or pickling."""

    addresses: tuple[str, ...]
    rank: int | None
    timeout: float
    wire_dtype: str = "float32"
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    token_name: str | None = None  # Set in a pickled copy, and empty if it was given no token.
    transport: str = "auto"

    def connect(self) -> _native.Client:
        token = self._find_token()
        try:
            client = _native.connect(
                self.addresses,
                self.rank,
                self.timeout,
                self.wire_dtype,
                token,
                self.ca_file,
                self.transport == "tcp",
            )
        except UnauthorizedError as error:
            if token is not None or self.token_name is None:
                raise
            raise UnauthorizedError(
                f"{error}. This store comes from a pickle, which holds no token: set EMBANK_TOKEN "
                f"or EMBANK_TOKEN_FILE, or first call embank.connect({list(self.addresses)}, "
                "token=...) in this process"
            ) from None
        if token is not None:
            _name_token(self.addresses, token)
        return client

    def _find_token(self) -> str | None:
        """The token to connect with. Given None, the client takes the one in the environment."""
        if self.token_name is None:
            return self.token
        if not self.token_name and {"EMBANK_TOKEN", "EMBANK_TOKEN_FILE"} & os.environ.keys():
            return None
        known = _tokens.get(self.addresses, {})
        return known.get(self.token_name, next(iter(known.values()), None))

    def _reduce_with_token(self) -> tuple[Any, ...]:
        token = self._find_token()
        name = self.token_name if token is None else None
        return Remote, astuple(replace(self, token=token, token_name=name))

    def __reduce__(self) -> tuple[Any, ...]:
        # Some of a new worker's arguments, such as a DataLoader's DataPipe, pickle themselves.
        if multiprocessing.context.get_spawning_popen() is not None:
            return self._reduce_with_token()
        name = self.token_name or ""
        if self.token is not None:
            name = _name_token(self.addresses, self.token)
        return Remote, astuple(replace(self, token=None, token_name=name))

    def __str__(self) -> str:
        return "at " + ", ".join(self.addresses)


# What multiprocessing sends to a worker goes through a pipe, and never into a file.
ForkingPickler.register(Remote, Remote._reduce_with_token)
