"""The two ways to get a store."""

import os
import warnings
from collections.abc import Iterable

from embank import _native
from embank._arrays import as_count, as_number, as_path
from embank._handle import Handle
from embank._job import distributed_rank
from embank._remote import Remote
from embank._spec import dtype_name
from embank._store import Store
from embank.errors import InvalidArgumentError


def open(
    path: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    restore: str | os.PathLike[str] | None = None,
    shards: int | None = None,
    durability: str | None = None,
    accept_loss: bool = False,
    timeout: float = 30.0,
) -> Store:
    """A store inside this process: in memory, or kept in the directory `path`.

    It opens what the directory holds. With nothing there, it starts from the checkpoint `restore`.
    `durability` is "checkpoint", "log" or "fsync": by default the one in `config`, a TOML file, or
    else "log". `shards` is the default for each table. `timeout` bounds each call, in seconds.

    If the log is lost or damaged, the store does not open. With `accept_loss` it goes back to the
    newest state that can be reached, and sets aside what it gives up.
    """
    if not isinstance(accept_loss, bool):
        raise InvalidArgumentError(f"accept_loss must be True or False, not {accept_loss!r}")
    if durability not in (None, "checkpoint", "log", "fsync"):
        raise InvalidArgumentError(
            f"durability must be 'checkpoint', 'log' or 'fsync', not {durability!r}"
        )
    if not isinstance(config, str | os.PathLike | None):
        raise InvalidArgumentError(f"config must be the path of a TOML file, not {config!r}")
    client, notes = _native.open(
        config,
        None if shards is None else as_count(shards, "shards", 2**32),
        as_number(timeout, "timeout"),
        None if path is None else as_path(path, "the directory"),
        None if restore is None else as_path(restore, "restore"),
        durability,
        accept_loss,
    )
    store = Store(Handle(client, None))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return store


def connect(
    address: str | Iterable[str],
    *,
    rank: int | None = None,
    token: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    timeout: float = 30.0,
    wire_dtype: object = "float32",
    transport: str = "auto",
) -> Store:
    """A client of the node at "HOST:PORT", or of the first in a list that answers.

    Sync mode needs a `rank`; under torch.distributed it defaults to the process's. `timeout` bounds
    each call, this one too, in seconds and with retries.

    `token` defaults to $EMBANK_TOKEN, or to what the file $EMBANK_TOKEN_FILE holds. With a
    `ca_file`, by default $EMBANK_CA_FILE, the client speaks TLS and trusts that file's authorities.

    With a `wire_dtype` of "bfloat16" or "float16", pulled rows and the tables' gradients are
    rounded to that type on the way, which halves their bytes. The caller still sees float32.

    A node on the same host is reached through shared memory, unless `transport` is "tcp".
    """
    if not isinstance(transport, str) or transport not in ("auto", "tcp"):
        raise InvalidArgumentError(f'transport must be "auto" or "tcp", not {transport!r}')
    if not isinstance(token, str | None):
        raise InvalidArgumentError(f"token must be a text, not of type {type(token).__name__}")
    several = isinstance(address, Iterable) and not isinstance(address, str)
    addresses = tuple(address) if several else (address,)
    if not all(isinstance(one, str) and one.isascii() for one in addresses):
        raise InvalidArgumentError(f"an address is a text like '127.0.0.1:7400', not {address!r}")
    remote = Remote(
        tuple(map(str, addresses)),
        distributed_rank() if rank is None else as_count(rank, "rank", 2**32),
        as_number(timeout, "timeout"),
        str(dtype_name(wire_dtype)).encode(errors="replace").decode(),
        token and token.encode(errors="replace").decode(),
        None if ca_file is None else os.path.abspath(as_path(ca_file, "ca_file")),
        transport=transport,
    )
    return Store(Handle(remote.connect(), remote))
