"""The rules of docs/retention.md on plain dicts, for a table with SGD(lr=1, momentum=1).

On small whole numbers that is exact in any order. The momentum shows whether slots start afresh.
"""

import collections
import copy
from dataclasses import dataclass, field, replace

import numpy as np

from cluster import owners

INITIAL = 5


@dataclass
class ModelTable:
    admit_after: int = 1
    max_pending: int = 2**20
    ttl_steps: int | None = None
    max_rows: int | None = None
    rows: dict = field(default_factory=dict)  # id: (value, momentum)
    last_steps: dict = field(default_factory=dict)
    pending: dict = field(default_factory=dict)  # id: (since, count)
    steps: int = 0
    clock: int = 0

    def read(self, ids):
        return [self.rows.get(id_, (INITIAL, 0)) for id_ in ids]

    def books(self):
        return {id_: (step, 0) for id_, step in self.last_steps.items()} | self.pending

    def push(self, ids, grads):
        self.steps += 1
        self.clock += 1
        sums = collections.Counter()
        for id_, grad in zip(ids, grads, strict=True):
            sums[id_] += grad
        for id_, count in collections.Counter(ids).items():
            since, earlier = self.pending.get(id_, (self.clock, 0))
            if id_ not in self.rows and earlier + count < self.admit_after:
                self.pending[id_] = since, earlier + count
                continue
            value, momentum = self.rows.get(id_, (INITIAL, 0))
            self._set(id_, value - momentum - sums[id_], momentum + sums[id_])
        self._settle()

    def assign(self, ids, values, steps):
        if steps is not None:
            self.clock += max(steps - self.steps, 0)
            self.steps = steps
        for id_, value in zip(ids, values, strict=True):
            self._set(id_, value, 0)
        self._settle()

    def remove(self, ids):
        for id_ in ids:
            for each in self.rows, self.last_steps, self.pending:
                each.pop(id_, None)

    def has_rules(self):
        return bool(self.admit_after > 1 or self.ttl_steps or self.max_rows)

    def altered(self, **rules):
        """The table under these rules, or None if it would lose rows."""
        table = replace(copy.deepcopy(self), **rules)
        if not self.has_rules():
            table.clock = self.steps
            table.last_steps = dict.fromkeys(self.rows, self.steps)
        most = table.admit_after - 1
        table.pending = {i: (since, min(n, most)) for i, (since, n) in self.pending.items() if most}
        table._settle()
        return table if len(table.rows) == len(self.rows) else None

    def _set(self, id_, value, momentum):
        self.pending.pop(id_, None)
        self.rows[id_] = value, momentum
        self.last_steps[id_] = self.clock

    def _settle(self):
        if self.ttl_steps:
            oldest = self.clock - self.ttl_steps
            self.remove([id_ for id_, step in self.last_steps.items() if step <= oldest])
        if self.max_rows:
            self._trim(self.last_steps, self.max_rows)
        self._trim({id_: since for id_, (since, _) in self.pending.items()}, self.max_pending)

    def _partitions(self):
        most = min(
            4096,
            self.max_rows // 1024 if self.max_rows else 4096,
            self.max_pending // 256 if self.admit_after > 1 else 4096,
        )
        return 1 << max(most.bit_length() - 1, 0)

    def _trim(self, steps, limit):
        count = self._partitions()
        if len(steps) <= limit // count:
            return
        ids = np.array([id_ for _, id_ in sorted((step, id_) for id_, step in steps.items())])
        partitions = owners(ids, count)
        for partition in np.unique(partitions).tolist():
            own = ids[partitions == partition].tolist()
            share = limit // count + (partition < limit % count)
            self.remove(own[: max(len(own) - share, 0)])
