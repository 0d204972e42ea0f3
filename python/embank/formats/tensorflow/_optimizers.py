"""Finds the slots, hyperparameters and step counts of TensorFlow's many optimizers."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from embank.formats._slots import optimizer_with
from embank.formats.tensorflow._variables import Variables

# For each optimizer that embank has, TensorFlow's names of its slots. TF 1 numbers them.
_ADAM = {
    **dict.fromkeys(("m", "0", "momentum", "momenta"), "m"),
    **dict.fromkeys(("v", "1", "velocity", "velocities"), "v"),
    **dict.fromkeys(("vhat", "vmax", "velocity_hat"), "vmax"),
}
_ADAGRAD = dict.fromkeys(("accumulator", "accumulators", "0"), "accumulator")
_MOMENTUM = dict.fromkeys(("momentum", "momenta", "m", "0"), "momentum")
_SLOTS = {
    **dict.fromkeys(("adam", "adamw", "lazyadam"), _ADAM),
    **dict.fromkeys(("adagrad", "rowwiseadagrad"), _ADAGRAD),
    **dict.fromkeys(("sgd", "momentum"), _MOMENTUM),
    "ftrl": {
        **_ADAGRAD,
        "accum": "accumulator",
        **dict.fromkeys(("linear", "linears", "1"), "linear"),
    },
}
_OTHERS = ("rmsprop", "adadelta", "adamax", "nadam", "lamb", "lion", "proximaladagrad", "adafactor")
_KNOWN = "|".join([*_SLOTS, *_OTHERS])

_OBJECT_SLOT = re.compile(r"(.+)/\.OPTIMIZER_SLOT/(.+)/([^/]+)")
_LISTED_SLOT = re.compile(r"(?:(.+)/)?_variables/(\d+)")
_NAMED_SLOT = re.compile(rf"(.+)/({_KNOWN})(?:_(\d+))?(?:/([^/]+))?", re.IGNORECASE)
_SCOPED_SLOT = re.compile(rf"((?:.+/)?({_KNOWN})(?:_\d+)?)/(.+)/([^/]+)", re.IGNORECASE)
_KERAS_SLOT = re.compile(r"(.+?)_(gradient_accumulator|velocity_hat|[a-z]+)")
# Any optimizer of Keras may have these beside its own slots.
_AUXILIARY_SLOTS = ("average", "gradient_accumulator")
_INNER = "/inner_optimizer"
_POWER = re.compile(r"(.*/)?beta[12]_power(_\d+)?")
_BOOKKEEPING = re.compile(r"keras_api/.*|(.*/)?_?metrics/.*|save_counter|(.*/)?global_step")

_HYPERPARAMETERS = {
    "lr": ("learning_rate", "_learning_rate", "_current_learning_rate"),
    "momentum": ("momentum",),
    "lr_power": ("learning_rate_power",),
    "l1": ("l1_regularization_strength",),
    "l2": ("l2_regularization_strength",),
}
_OPTIONS_OF = {"sgd": ("momentum",), "ftrl": ("lr_power", "l1", "l2")}
_USUAL_BETAS = (0.9, 0.999)
_USUAL_WEIGHT_DECAY = 0.004


@dataclass
class SavedOptimizer:
    """A variable's optimizer, whose own scalars are under the path `scope`.

    `slots` has their keys by TensorFlow's names. `generation` is 1 for `tf.train`, 2 for the
    optimizers of Keras up to 2.10, and 3 for later ones.
    """

    kind: str
    scope: str
    generation: int
    slots: dict[str, str] = field(default_factory=dict)

    def own_slots(self) -> dict[str, str] | None:
        """The slots' keys by embank's slot names, or None if embank has no such optimizer."""
        names = _SLOTS.get(self.kind, {})
        slots = {slot: key for slot, key in self.slots.items() if slot not in _AUXILIARY_SLOTS}
        if self.kind not in (*_SLOTS, *_OTHERS):  # Named by its user.
            fitting = (_ADAM, _ADAGRAD, _SLOTS["ftrl"], _MOMENTUM)
            fitting = fitting[::-1] if len(slots) == 1 else fitting
            names = next((each for each in fitting if set(slots) <= set(each)), {})
        if not set(slots) <= set(names):
            return None
        return {names[slot]: key for slot, key in sorted(slots.items())}


class Optimizers:
    """`trained` gives a variable's optimizer by key. `state` has the keys of non-parameters."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self.trained: dict[str, SavedOptimizer] = {}
        self.unmatched: list[str] = []
        for key, optimizer, slot, slot_key in (*self._by_path(), *self._by_label()):
            trained = self.trained.setdefault(key, optimizer)
            if (trained.kind, trained.scope) == (optimizer.kind, optimizer.scope):
                trained.slots.setdefault(slot, slot_key)
            else:
                self.unmatched.append(slot_key)
        self._scopes = {
            scope
            for scope, _, leaf in (path.rpartition("/") for path in variables.keys)
            if leaf in ("iter", "_iterations") and scope
        }
        self.state = {key for each in self.trained.values() for key in each.slots.values()}
        self.state.update(self.unmatched)
        for path, key in variables.keys.items():
            is_own = path.rpartition("/")[0] in self._scopes and variables.tensors[key].shape == ()
            if is_own or _POWER.fullmatch(path) or _BOOKKEEPING.fullmatch(path):
                self.state.add(key)

    def _by_path(self) -> Iterator[tuple[str, SavedOptimizer, str, str]]:
        keys, labels = self._variables.keys, self._variables.labels
        for path, key in keys.items():
            if (m := _OBJECT_SLOT.fullmatch(path)) and m[1] in keys:
                scope = m[2].replace(".S", "/").replace("..", ".")
                words = labels.get(keys.get(f"{scope}/iter", key), "").split("/")
                kind = next((k for k in map(_kind, reversed(words)) if re.fullmatch(_KNOWN, k)), "")
                generation = 2 if f"{scope}/iter" in keys else 1
                yield keys[m[1]], SavedOptimizer(kind, scope, generation), m[3], key
            elif (m := _NAMED_SLOT.fullmatch(path)) and m[1] in keys:
                yield keys[m[1]], SavedOptimizer(_kind(m[2]), "", 1), m[4] or m[3] or "0", key
            elif (m := _SCOPED_SLOT.fullmatch(path)) and m[3] in keys:
                yield keys[m[3]], SavedOptimizer(_kind(m[2]), m[1], 2), m[4], key

    def _by_label(self) -> Iterator[tuple[str, SavedOptimizer, str, str]]:
        """Newer optimizers list their slots, and only a slot's name says whose it is."""
        variables = self._variables
        listed = sorted(
            (m[1] or "", int(m[2]), key)
            for path, key in variables.keys.items()
            if (m := _LISTED_SLOT.fullmatch(path)) and f"{m[1]}/_iterations" in variables.keys
        )
        by_label: dict[str, list[str]] = {}
        for key, label in variables.labels.items():
            if key in variables.tensors:
                by_label.setdefault(label.replace("/", "_"), []).append(key)
        orders = {scope: variables.trained_by(scope) for scope in {each[0] for each in listed}}
        seen: Counter[tuple[str, str]] = Counter()
        for scope, _, key in listed:
            label = variables.labels.get(key, "")
            if scope.endswith(_INNER):  # The LossScaleOptimizer's own name may come first.
                counter = variables.keys.get(f"{scope.removesuffix(_INNER)}/_iterations", "")
                label = label.removeprefix(variables.labels.get(counter, "").split("/")[0] + "/")
            optimizer, _, rest = label.partition("/")
            if "/" in rest:
                slot, _, owner = rest.partition("/")
            else:
                owner, slot = m.groups() if (m := _KERAS_SLOT.fullmatch(rest)) else ("", "")
            owners = by_label.get(owner.replace("/", "_")) or by_label.get(
                owner.removesuffix("_0"), []
            )
            if len(owners) > 1:  # Unnamed variables, whose slots come in the optimizer's order.
                owners = [each for each in orders[scope] if each in owners][seen[scope, rest] :]
                seen[scope, rest] += 1
            if owners and variables.tensors[owners[0]].shape == variables.tensors[key].shape:
                yield owners[0], SavedOptimizer(_kind(optimizer), scope, 3), slot, key
            else:
                self.unmatched.append(key)

    def of(self, key: str) -> SavedOptimizer:
        """A variable without slots was trained by the only optimizer, if there is just one."""
        scopes = [scope for scope in self._scopes if scope + _INNER not in self._scopes]
        only = scopes[0] if len(scopes) == 1 else ""
        return self.trained.get(key) or SavedOptimizer("", only, 2)

    def _is_plain_sgd(self, trained: SavedOptimizer) -> bool:
        """Keras up to 2.10 saves a momentum of 0 for it."""
        momentum = self._own(trained, "momentum")
        is_rmsprop = self._own(trained, "rho") is not None
        return not trained.slots and momentum is not None and not momentum[1] and not is_rmsprop

    def options(
        self, trained: SavedOptimizer, widths: dict[str, int], dim: int
    ) -> dict[str, Any] | None:
        """The options of the optimizer that has these slots and computes as TensorFlow's does."""
        if (options := optimizer_with(widths, dim)) is None:
            return None
        kind = options["kind"]
        if kind == "adam":
            found = [self._own(trained, f"beta_{n}") for n in (1, 2)]
            betas = [each[1] if each else _USUAL_BETAS[n] for n, each in enumerate(found)]
            options.update(betas=betas, flavor="torch" if trained.generation == 1 else "tensorflow")
            if trained.kind == "adamw" and trained.generation == 3:
                options["weight_decay"] = _USUAL_WEIGHT_DECAY
        elif kind == "adagrad" and trained.generation < 3:  # Its eps is outside the root.
            options.update(lr=0.001, initial_accumulator=0.1)
            options.update({"eps": 1e-7} if trained.generation == 2 else {})
        elif widths and kind in ("adagrad", "sgd") and trained.generation > 1:
            options["flavor"] = "tensorflow"
        # Without slots, the lr may be that of any optimizer.
        is_known = widths or self._is_plain_sgd(trained)
        for option in ("lr", *_OPTIONS_OF.get(kind, ())) if is_known else ():
            if (value := self._own(trained, *_HYPERPARAMETERS[option])) and value[1]:
                options[option] = value[1]
        return options

    def steps(self, trained: SavedOptimizer) -> tuple[int | None, list[str]]:
        """The step count, and the keys of the scalars that an export must advance with it."""
        if counter := self._own(trained, "iter", "_iterations"):
            return int(counter[1]), [counter[0]]
        global_step = self._variables.number("global_step")
        powers = [self._own(trained, f"beta{n}_power") for n in (1, 2)] if trained.slots else []
        keys = [each[0] for each in (global_step, *powers) if each]
        if powers and powers[0] and powers[1] and 0 < powers[1][1] < 1:
            # TF 1's Adam keeps beta ** (t + 1). Both must agree that its betas are the usual ones.
            steps = round(math.log(powers[1][1]) / math.log(_USUAL_BETAS[1])) - 1
            expected = _USUAL_BETAS[0] ** (steps + 1)
            agree = math.isclose(powers[0][1], expected, rel_tol=0.01, abs_tol=1e-36)
            if agree and not (global_step and abs(global_step[1] - steps) <= steps / 1000):
                return max(steps, 0), keys
        return (int(global_step[1]) if global_step else None), keys

    def _own(self, trained: SavedOptimizer, *names: str) -> tuple[str, Any] | None:
        return self._variables.number(*(f"{trained.scope}/{name}".lstrip("/") for name in names))


def _kind(name: str) -> str:
    return re.sub(r"_\d+$|_", "", name.lower())
