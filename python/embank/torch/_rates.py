"""A param group's learning rate, which starts afresh when its table gets another optimizer."""

from typing import Any

from embank._known_tables import KnownTable


def follow_table(group: dict[str, Any], table: KnownTable) -> None:
    """Gives `group` the table's rate, if its own was meant for another optimizer."""
    if not table.has_optimizer(group.get("optimizer")):
        if "initial_lr" in group:
            # A scheduler has left this key. Many compute each rate from their own copy of it, and
            # would undo a change to "lr", so the schedule is scaled on its way to the store.
            peak = max(float(group.get(key, 0)) for key in ("initial_lr", "max_lr", "lr"))
            group["scale"] = table.lr / (peak or 1)
        else:
            group["lr"] = table.lr
    group["optimizer"] = table.optimizer


def rate_to_push(group: dict[str, Any]) -> float:
    return float(group["lr"]) * float(group.get("scale", 1))
