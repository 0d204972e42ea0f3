"""Gives each table its rate for a step of a torch optimizer, and one that follows it its rule."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

import embank
from embank._known_tables import KnownTable, KnownTables, Rate, adopt_optimizer, known_tables
from embank.torch._inputs import table_error
from embank.torch._parameter.handle import TableHandle
from embank.torch._parameter.whole_rows import is_trained_by_job
from embank.torch._steps.holders import FIRST_LR, Group
from embank.torch._steps.rules import ASK_FOR_OPTIMIZER, Form, Rule, rule_of

# The table's slot for each tensor of torch's state.
_SLOTS = {
    "momentum_buffer": "momentum",
    "sum": "accumulator",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "vmax",
}
_NUMBERS_PER_ASSIGN = 1 << 19
_MOST_DISPLACED = 1024

State = dict[str, Any]  # What an optimizer keeps for a handle. `load_state_dict` makes a new one.


@dataclass
class _Following:
    """What this process has made of one following table."""

    served: tuple[Form, str] | None = None  # The stored optimizer was last seen to serve this form.
    owner: State | None = None  # The table's slots are the rest of this state.
    displaced: list[State] = field(default_factory=list)  # The earlier owners.

    def pass_to(self, state: State | None) -> None:
        if self.owner is not None and self.owner is not state:
            self.displaced = [*self.displaced[-_MOST_DISPLACED:], self.owner]
        self.owner = state


_FOLLOWING: weakref.WeakKeyDictionary[embank.Store, dict[str, _Following]]
_FOLLOWING = weakref.WeakKeyDictionary()


class StockStep:
    """One step of `optimizer` on the tables of one store."""

    def __init__(
        self, optimizer: Optimizer, store: embank.Store, held: list[tuple[Group, TableHandle]]
    ) -> None:
        self._optimizer, self._store = optimizer, store
        self._following = _FOLLOWING.setdefault(store, {})
        self.tables: dict[str, list[TableHandle]] = {}
        self._groups: dict[str, Group] = {}
        self._rules: dict[int, Rule] = {}  # By the id() of a group.
        self._stepped: list[str] = []
        self._states: dict[str, State] = {}
        for group, handle in held:
            self.tables.setdefault(handle.table, []).append(handle)
            first = self._groups.setdefault(handle.table, group)
            if first is not group and _options(first) != _options(group):
                cause = "its layers are in param groups with different options. Put them in one"
                raise table_error(handle.table, cause)
        self.factors = {
            name: self._factor(name)
            for name, group in self._groups.items()
            if group.get("maximize") or group.get("dampening")
        }

    def rates(self, known: KnownTables, names: list[str]) -> dict[str, float | Rate]:
        rates: dict[str, float | Rate] = {}
        last: Rule | None = None
        self._stepped = names
        for name in names:
            if (table := known[name]).follows_trainer:
                rule = self._rule(name)
                self._follow(name, table, rule)
                if rule is not last:
                    last, rate = rule, Rate(rule.lr, rule.values)
                rates[name] = rate
            else:
                rates[name] = table.lr * _schedule(self._groups[name], name)
        return rates

    def count(self) -> None:
        """Keeps the count where torch does, so that `state_dict` carries it."""
        is_sgd = isinstance(self._optimizer, torch.optim.SGD)
        counts: dict[int, torch.Tensor] = {}  # Tables share these, since a tensor is slow to make.
        last: Any = None
        for name in self._stepped:
            # SGD without a momentum has no state, and TorchRec's optimizers rely on that.
            if is_sgd and not self._groups[name]["momentum"]:
                continue
            state = self._state(name)
            if (before := state.get("step", 0)) is not last:
                last, count = before, int(before) + 1
            if count not in counts:
                counts[count] = _counter(count)
            state["step"] = counts[count]
            if is_sgd and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.empty(0)  # Its numbers are in the table's slot.

    def _state(self, name: str) -> State:
        if (state := self._states.get(name)) is None:
            state = self._states[name] = self._find_state(name)
        return state

    def _find_state(self, name: str) -> State:
        states, following = self._optimizer.state, self._following.get(name)
        state: State | None = states.get(self.tables[name][0])
        if following is not None and following.owner is not state:
            # Several layers may share the table, and the one that has its state may be frozen.
            state = next((each for each in states.values() if each is following.owner), state)
        return states[self.tables[name][0]] if state is None else state

    def _rule(self, name: str) -> Rule:
        group = self._groups[name]
        if (rule := self._rules.get(id(group))) is None:
            reads_state = group.get("lr_decay") or (
                group.get("dampening") and group.get("momentum")
            )
            rule = rule_of(self._optimizer, group, self._state(name) if reads_state else {}, name)
            if not reads_state:
                self._rules[id(group)] = rule
        return rule

    def _factor(self, name: str) -> float:
        group = self._groups[name]
        sign = -1 if group.get("maximize") else 1
        if group.get("dampening") and known_tables(self._store)[name].follows_trainer:
            return sign * self._rule(name).factor
        return sign

    def _follow(self, name: str, table: KnownTable, rule: Rule) -> None:
        """Has the table adopt the rule, with slots that are this optimizer's state."""
        form = rule.form
        following = self._following.get(name) or self._following.setdefault(name, _Following())
        if form.has_slots:
            state = self._state(name)
            # Some loaders, such as TorchRec's, copy a new state into the tensors of the old one.
            if following.owner is not state or not state or _was_edited(state.get("step")):
                self._take_over(name, rule)
            else:
                self._heed_edits(name, state)
        if following.served != (form, table.optimizer):
            self._adopt(name, rule, restart=False)
            if not form.has_slots and table.spec.optimizer.kind != form.kind.kind:
                following.pass_to(None)

    def _take_over(self, name: str, rule: Rule) -> None:
        """For an optimizer that is new, or has a new state."""
        state, following = self._state(name), self._following[name]
        is_new = not int(state.get("step", 0))
        if not is_new and any(each is state for each in following.displaced):
            kind = type(self._optimizer).__name__
            cause = f"another optimizer has stepped it since this {kind} did"
            advice = f"A table keeps the state of only one. {ASK_FOR_OPTIMIZER}"
            raise table_error(name, f"{cause}. {advice}")
        # A new optimizer starts afresh, as in torch. But the slots that another run has left are
        # kept, since this may be that run after a restart, or one more of its workers.
        self._adopt(name, rule, restart=is_new and is_trained_by_job(self._store, name))
        if loaded := {key: state[key] for key in _SLOTS if _is_matrix(state.get(key))}:
            self._move_to_slots(name, loaded)
        state.update({key: state[key].clone() for key in _SLOTS if _was_edited(state.get(key))})
        state["step"] = _counter(int(state.get("step", 0)))
        following.pass_to(state)

    def _heed_edits(self, name: str, state: State) -> None:
        """A matrix that was put into the state goes to its slot. An edit in place has no effect."""
        for key in state:
            if key not in _SLOTS:
                continue
            if _is_matrix(state[key]):
                self._move_to_slots(name, {key: state[key]})
            elif _was_edited(state[key]):
                raise table_error(
                    name,
                    f"its optimizer's {key!r} was edited in place, but the state is in the table's "
                    "slots. Set those with table.assign, or start afresh with a new optimizer",
                )

    def _adopt(self, name: str, rule: Rule, restart: bool) -> None:
        wanted = rule.as_optimizer(self._groups[name].get(FIRST_LR) or rule.lr, name)
        adopt_optimizer(self._store, name, wanted, restart)
        self._following[name].served = (rule.form, known_tables(self._store)[name].optimizer)

    def _move_to_slots(self, name: str, loaded: dict[str, torch.Tensor]) -> None:
        """For the state of an optimizer that trained the weight before it was converted."""
        table, state = self._store.table(name), self._state(name)
        spec, kept = table.spec, table.retrieve([]).slots
        slots = {}
        for key, values in loaded.items():
            if len(values) != spec.vocabulary_size:
                cause = f"its optimizer has loaded a {key!r} of shape {tuple(values.shape)}"
                raise table_error(name, f"{cause}, which is that of another weight")
            if _SLOTS[key] in kept:
                slots[_SLOTS[key]] = values.to_dense()
        steps = int(state["step"]) if "step" in state else None
        rows_at_once = _NUMBERS_PER_ASSIGN // spec.dim
        for ids in torch.split(torch.arange(spec.vocabulary_size or 0), rows_at_once):
            some = {slot: values[ids].float().cpu().numpy() for slot, values in slots.items()}
            table.assign(ids.numpy(), table.pull(ids.numpy()), slots=some, steps=steps)
        state.update({key: torch.empty(0) for key in loaded})


def _is_matrix(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0


def _was_edited(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_inference() and value._version > 0


def _counter(steps: int) -> torch.Tensor:
    return torch.tensor(float(steps), device="cpu")


def _options(group: Group) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names", "name")}


def _schedule(group: Group, table: str) -> float:
    """The group's rate over the one that it was made with, or over the peak of its cycle."""
    lr, first = group.get("lr"), group.get("max_lr", group.get(FIRST_LR, group.get("initial_lr")))
    if lr is None or first is None:
        return 1
    if not first and lr:
        cause = "its rate is scaled as its param group's is, so the group cannot be made with lr=0"
        raise table_error(table, cause)
    return float(lr) / float(first) if lr else 0
