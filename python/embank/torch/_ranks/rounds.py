"""The round that a step's push belongs to, so that the ranks of a job make one update."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import embank
from embank.torch._inputs import table_error
from embank.torch._parameter.base import HandleBase
from embank.torch._ranks.exchange import meet_ranks
from embank.torch._ranks.group import is_embedded, world_size
from embank.torch._ranks.meetings import Team, key_value_store, team

# How long a first step waits to hear which tables the other ranks hold. They may have none.
_SECONDS_FOR_CLAIMS = 3.0
_ON_THEIR_OWN = "embank.torch.Optimizer(model, sync=False)"


@dataclass(slots=True, eq=False)
class _Findings:
    """What the ranks of one team have found out about a store."""

    team: Team
    has_rounds: bool
    is_the_same_for_all: bool = False


@dataclass(slots=True, eq=False)
class _Claims:
    """The names of the tables that this rank trains in embedded stores."""

    made: set[str] = field(default_factory=set)
    times: int = 0  # How often it has added to them.
    unshared: set[str] = field(default_factory=set)  # It knows that no other rank holds these.


_FINDINGS: weakref.WeakKeyDictionary[embank.Store, _Findings] = weakref.WeakKeyDictionary()
_CLAIMS: weakref.WeakKeyDictionary[Team, _Claims] = weakref.WeakKeyDictionary()


def round_of(
    store: embank.Store, tables: Mapping[str, Sequence[HandleBase]], sync: bool | None
) -> tuple[int, int, int] | None:
    """The job, the rank and the number of ranks, once all of those have come to this step.

    A table that has a gradient on any rank then has one on all, as a dense weight has under DDP.
    """
    if sync is False or world_size() == 1:
        return None
    if is_embedded(store):
        _check_no_other_rank_holds(list(tables))
        return None
    findings, first = _findings_of(store), next(iter(tables.values()))[0]
    if not findings.has_rounds:
        if sync:
            cause = """sync=True needs rounds, but the node's file says mode = "async\""""
            raise table_error(first.table, cause)
        return None
    trained = {
        name for name, handles in tables.items() if any(map(HandleBase.has_gradient, handles))
    }
    is_new = not findings.is_the_same_for_all
    if meet_ranks(first, "step", has_news=is_new or len(trained) < len(tables)):
        news = findings.team.swap_notes([is_new, list(trained)])
        if any(is_new for is_new, _ in news):
            _check_one_store(store, first.table, findings)
        for name in (tables.keys() - trained) & {name for _, names in news for name in names}:
            tables[name][0].ensure_gradient().is_real = True
    assert findings.team.job is not None
    return findings.team.job, findings.team.rank, findings.team.size


def _findings_of(store: embank.Store) -> _Findings:
    findings = _FINDINGS.get(store)
    if findings is None or findings.team is not team():
        findings = _FINDINGS[store] = _Findings(team(), store.status()["has_rounds"])
    return findings


def _check_one_store(store: embank.Store, table: str, findings: _Findings) -> None:
    """All ranks call it. An epoch's id is random, so it tells one store from another."""
    epoch = None
    with contextlib.suppress(embank.Error):  # The push will report it, and no rank is left waiting.
        epoch = store.status()["epoch"]
    epochs = findings.team.swap_notes(epoch)
    if len(set(epochs) - {None}) > 1:
        raise table_error(
            table,
            "the ranks are connected to different stores, so each would train rows of its own. "
            f"Give all the same address, or say that you mean it with {_ON_THEIR_OWN}",
        )
    findings.is_the_same_for_all = None not in epochs


def _check_no_other_rank_holds(tables: list[str]) -> None:
    """It makes no collective call, since ranks with tables of their own need not step together."""
    claims = _CLAIMS.setdefault(team(), _Claims())
    if claims.unshared.issuperset(tables):
        return
    shared = tables if team().is_fake else _held_by_several(tables, claims)
    if shared:
        raise table_error(
            shared[0],
            "several ranks hold a table of this name, each in a store of its own from "
            "embank.open(), so their rows would drift apart. Run `embank serve`, and have every "
            f"rank call embank.connect. Or say that you mean it with {_ON_THEIR_OWN}",
        )


def _held_by_several(tables: list[str], claims: _Claims) -> list[str]:
    values, own = key_value_store(), team()
    new = [name for name in tables if name not in claims.made]
    claims.made.update(new)
    claims.times += bool(new)
    ranks = [f"embank/claimed/{rank}/{claims.times}" for rank in range(own.size)]
    try:
        for name in new:
            if int(values.compare_set(f"embank/holder/{name}", "", str(own.rank))) != own.rank:
                values.set(f"embank/shared/{name}", "yes")
        if new:
            values.set(ranks[own.rank], "yes")
        # Until all ranks have made their claims, each step looks again.
        deadline = time.monotonic() + (_SECONDS_FOR_CLAIMS if new else 0)
        is_settled = own.poll(lambda: values.check(ranks), deadline)
        shared = [name for name in tables if values.check([f"embank/shared/{name}"])]
    except RuntimeError:
        # The rank that serves these values has ended, and the job with it.
        is_settled, shared = True, []
    if is_settled and not shared:
        claims.unshared.update(tables)
    return shared
