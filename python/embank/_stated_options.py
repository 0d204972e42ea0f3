"""Keeps the options that a program asks for, when its table goes back to an earlier state."""

import json
from typing import Any

from embank import _native

_LIMITS = ("vocabulary_size", "admit_after", "max_pending", "ttl_steps", "max_rows")
_ALTERABLE = ("optimizer", "dtype", "combiner", *_LIMITS)


def alter_again(
    client: _native.Client, name: str, stated: dict[str, Any], before: dict[str, Any]
) -> str | None:
    """Gives the table the `stated` options that it had `before` it went back, and has now lost.

    The result is a warning for the user, if it has changed any.
    """
    now = json.loads(client.spec(name))
    options = {
        key: before[key]
        for key in _ALTERABLE
        if key in stated and agrees(stated[key], before[key]) and not agrees(stated[key], now[key])
    }
    if "optimizer" in stated and now.get("follows_trainer") and "follows_trainer" not in before:
        client.alter(name, json.dumps({"optimizer": before["optimizer"]}))
    if not options:
        return None
    client.alter(name, json.dumps(options))
    return f"table {name!r} was saved with another {', '.join(options)}, and is altered again"


def agrees(stated: Any, stored: Any) -> bool:
    if not isinstance(stored, dict):
        return bool(stated == stored)
    # An optimizer is stated by its kind or by all of its options. Each client may have its own lr.
    options = {"kind": stated.lower()} if isinstance(stated, str) else stated
    return all(stored.get(key) == value for key, value in options.items() if key != "lr")
