"""Draws a training loop, as lines of Python that run on torch.nn and on embank alike.

The value of a line that is an expression is compared, so `_ =` hides one that may differ.
"""

import random
import re
from dataclasses import dataclass

LAYERS = ["converted", "converted", "tied", "separate", "unbounded", "collection"]

# Two layers on one table are known to belong together by the optimizer that holds both.
UNTIED = ["separate", "unbounded"]

RULES = {
    "SGD": [
        "lr=0.2",
        "lr=0.2, weight_decay=0.1",
        "lr=0.1, momentum=0.9",
        "lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.05",
        "lr=0.1, foreach=True",
        "lr=0.1, momentum=0.5, fused=True",
        "lr=0.02, maximize=True",
        "lr=0.1, momentum=0.9, dampening=0.5",
    ],
    "Adagrad": [
        "lr=0.1",
        "lr=0.2, initial_accumulator_value=0.1, eps=1e-3",
        "lr=0.1, weight_decay=0.1, foreach=True",
        "lr=0.1, lr_decay=0.3",
    ],
    "Adam": [
        "lr=0.05",
        "lr=0.05, betas=(0.7, 0.9), eps=1e-2",
        "lr=0.05, betas=(0.5, 0.5), amsgrad=True",
        "lr=0.05, weight_decay=0.1",
        "lr=0.05, eps=1e-3, fused=True",
        "lr=torch.tensor(0.05), eps=1e-3",
    ],
    "AdamW": ["lr=0.05", "lr=0.05, weight_decay=0.3, eps=1e-3", "lr=0.02, maximize=True"],
}

# A table's own optimizer, and what torch.optim calls it.
STATED = {
    "embank.SGD(lr=0.3)": ("SGD", {"lr": 0.3}),
    "embank.SGD(lr=0.1, momentum=0.9)": ("SGD", {"lr": 0.1, "momentum": 0.9}),
    "embank.Adagrad(lr=0.15)": ("Adagrad", {"lr": 0.15}),
    "embank.Adam(lr=0.03)": ("SparseAdam", {"lr": 0.03}),
}

SCHEDULES = [
    "StepLR({}, 2, 0.5)",
    "ExponentialLR({}, 0.8)",
    "LambdaLR({}, lambda step: min(step / 2, 1))",
    "CosineAnnealingLR({}, 20)",
    "LinearLR({}, 0.25, total_iters=3)",
    "OneCycleLR({}, 0.1, total_steps=20, cycle_momentum=False)",
]

EACH_GRADIENT = "for p in model.parameters():\n    if p.grad is not None: "

FREEZES = [
    "users.requires_grad = {}",
    "_ = users.requires_grad_({})",
    "_ = model.features.requires_grad_({})",
    "_ = net.requires_grad_({})",
    "_ = model.head.requires_grad_({})",
    "for p in model.features.parameters(): p.requires_grad = {}",
    "for name, p in net.named_parameters(): p.requires_grad_({} or 'head' in name)",
]

ZEROINGS = [
    "model.zero_grad()",
    "net.zero_grad()",
    "model.zero_grad(set_to_none=False)",
    "nn.Sequential(model).zero_grad()",
    "for p in model.parameters(): p.grad = None",
    EACH_GRADIENT + "p.grad.zero_()",
    EACH_GRADIENT + "p.grad.detach_(); p.grad.data.zero_()",
]

GRADIENT_EDITS = [
    "nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
    "nn.utils.clip_grad_norm_(net.parameters(), 100.0)",
    "nn.utils.clip_grad_norm_(model.parameters(), 0.3, norm_type=1)",
    "nn.utils.clip_grad_norm_(model.parameters(), 0.03, norm_type='inf')",
    "nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)",
    "nn.utils.clip_grad_norm_(model.features.parameters(), 0.05, foreach=False)",
    "nn.utils.clip_grad_norm_(users, 0.02)",
    "if users.grad is not None: nn.utils.clip_grad_value_(model.parameters(), 0.02)",
    "if users.grad is not None: nn.utils.clip_grad_value_([users], 0.01, foreach=True)",
    EACH_GRADIENT + "p.grad /= 3",
    EACH_GRADIENT + "p.grad.data.mul_(0.5)",
    EACH_GRADIENT + "p.grad = p.grad * 2",
    EACH_GRADIENT + "p.grad = p.grad.clone()",
    EACH_GRADIENT + "p.grad.clamp_(-0.02, 0.03)",
    EACH_GRADIENT + "p.grad.div_(p.grad.norm() + 0.1)",
    EACH_GRADIENT + "torch.nan_to_num_(p.grad, 0.0, 0.0, 0.0)",
    "users.grad = None",
    "model.features.zero_grad()",
    "users.grad is None",
    "sum(p.grad.norm() ** 2 for p in model.parameters() if p.grad is not None)",
    "max([0] + [p.grad.abs().max().item() for p in model.parameters() if p.grad is not None])",
    "all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)",
]

# These need the whole matrix, so a vocabulary_size.
MATRIX_GRADIENT_EDITS = [
    "users.grad if users.grad is None else users.grad.to_dense().clone()",
    "if users.grad is not None: users.grad[2:5, 1] = 0",
    "if users.grad is not None: users.grad *= torch.linspace(1, 2, ROWS).unsqueeze(1)",
    "if users.grad is not None: users.grad.add_(users.detach(), alpha=0.1)",
    "if users.requires_grad: users.grad = torch.full_like(users, 0.1)",
]

MATRIX_USES = [
    "users.detach().clone()",
    "users.detach().numpy().copy()",
    "users[2].tolist()",
    "users.data.norm(dim=1)",
    "(users.shape, users.dtype is model.head.weight.dtype, len(items))",
    "_ = users.data.mul_(0.9)",
    "users.data[1] = 0.25",
    "users.data = users.data.flip(0)",
    "_ = users.data.clamp_(-1, 1)",
    "with torch.no_grad(): users[3:5] += 0.5",
    "with torch.no_grad(): users.copy_(nn.functional.normalize(users))",
    "torch.manual_seed(1); nn.init.normal_(users)",
    "with torch.no_grad():\n    for p in model.parameters(): p.mul_(0.95)",
]

REGULARISERS = [
    "0.01 * sum(p.square().sum() for p in model.parameters())",
    "0.05 * users.norm()",
    "0.1 * (users[1] @ users[4])",
]

# These would reach a table twice if two layers that are not tied read it.
_ALL_WEIGHTS = r"p\.square|p\.mul_"

ASIDES = [
    "with torch.no_grad(): _ = net({batch})",
    "with torch.inference_mode(): _ = net({batch})",
    "net({batch}).item()",
    "if users.requires_grad: _ = users.register_hook(lambda g: g.clamp(-0.05, 0.0377) * 2)",
    "_ = model.eval()",
    "_ = model.train()",
    "_ = model.to('cpu')",
    "_ = model.to(model.head.weight.dtype)",
    "model.load_state_dict(copy.deepcopy(model.state_dict()))",
    "copy.deepcopy(model)({batch}).item()",
    "[p.requires_grad for p in (users, items)]",
    "if model.head.bias.requires_grad: _ = torch.autograd.grad(net({batch}), model.head.bias)",
]


@dataclass
class Line:
    text: str
    earns: str | None = None  # A pattern for the embank error that may end the loop here.


class Loop:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pick, chance = self.random.choice, self.chance
        self.layers = pick(LAYERS)
        self.has_matrix = self.layers != "unbounded"
        self.model = {
            "mode": pick(["sum", "mean"]),
            "padding": pick([None, 0, 4]),
            "tied_head": self.layers in ("converted", "tied", "separate") and chance(0.3),
        }
        self.two_optimizers = chance(0.25)
        self.stated = pick(list(STATED)) if chance(0.8 if self.two_optimizers else 0.2) else None
        self.scaled, self.autocast = chance(0.2), chance(0.1)
        self.lines = []
        self._step_earns = None
        self._copied_at = None
        self._set_up()
        for _ in range(self.random.randint(3, 6)):
            self._iteration()
        if self._copied_at is not None:
            self._use_copy()

    def __str__(self):
        model = {"layers": self.layers, **self.model, "optimizer": self.stated}
        return "\n".join([f"# {model}", *(line.text for line in self.lines)])

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, *choices, earns=None):
        text = self.random.choice(choices).replace("{batch}", self._batch())
        if self.layers == "separate" and re.search(_ALL_WEIGHTS, text):
            earns = "two layers"
        self.lines.append(Line(text, earns))

    def _batch(self):
        only = self.random.choice([""] * 5 + [", ['users']", ", ['tags', 'items']", ", ['items']"])
        decode = ", decode=False" if self.model["tied_head"] and self.chance(0.3) else ""
        overflow = ", overflow=True" if self.scaled and self.chance(0.1) else ""
        return f"{self.random.randrange(1000)}{only}{decode}{overflow}"

    def _set_up(self):
        if not self.autocast and self.chance(0.1):
            self.add("_ = model.double()", "_ = model.to(torch.float64)")
        self.add("users, items = table_parameters(model)")
        self.add(
            "net = model", "net = model", "net = nn.DataParallel(model)", "net = Wrapper(model)"
        )
        if self.chance(0.15):
            self._freeze()
        if self.scaled:
            self.add("scaler = torch.amp.GradScaler('cpu', init_scale=64.0, growth_interval=2)")
        self._make_optimizers()

    def _optimizer(self, name, parameters, kind=None):
        kind = kind or self.random.choice(list(RULES))
        options = self.random.choice(RULES.get(kind, ["lr=0.02", "lr=0.05, eps=1e-3"]))
        self.add(f"{name} = optim.{kind}({parameters}, {options})")
        self.optimizers.append(name)
        return kind, options

    def _make_optimizers(self):
        self.optimizers, self.schedulers, self._step_earns = [], [], None
        tables = "list(model.features.parameters())"
        rest = "other_parameters(model)"
        shape = self.random.choice(["one"] * 6 + ["groups", "groups", "apart", "added"])
        cycles = False
        if self.two_optimizers:
            self._optimizer("dense", "model.parameters()")
            self.lines.insert(len(self.lines) - self.chance(0.5), Line("sparse = Optimizer(net)"))
            self.optimizers.append("sparse")
        elif self.chance(0.04):
            self._optimizer("opt", "model.parameters()", "RMSprop")
            if not self.stated:
                self._step_earns = "optimizer="
        elif self.chance(0.02) and self.layers not in UNTIED:
            self._optimizer("opt", rest)
            self._step_earns = "not being trained"
        elif shape == "one":
            kind, options = self._optimizer("opt", "net.parameters()")
            cycles = "Adam" in kind or "momentum" in options
        elif shape == "groups":
            self._optimizer("opt", f"[dict(params={tables}, lr=0.07), dict(params={rest})]")
        elif shape == "added":
            self._optimizer("opt", rest)
            self.add(f"opt.add_param_group(dict(params={tables}, lr=0.07))")
        else:
            self._optimizer("dense", rest)
            self._optimizer("sparse", tables, self.random.choice([None, "SparseAdam"]))
        for name in self.optimizers:
            if self.chance(0.35):
                schedule = self.random.choice(SCHEDULES)
                if cycles and self.chance(0.3):
                    schedule = "OneCycleLR({}, 0.1, total_steps=20)"
                self.add(f"{name}_schedule = lr_scheduler.{schedule.format(name)}")
                self.schedulers.append(f"{name}_schedule")

    def _iteration(self):
        """The usual order, in which any part may be forgotten, doubled, moved or interrupted."""
        parts = [self._backward] * self.random.choice([1, 1, 1, 2, 3])
        if self.scaled:
            parts += [self._scaled_step]
        else:
            parts += [self._edit_gradients] * self.random.choice([0, 0, 1, 1, 2])
            order = self.random.sample(self.optimizers, len(self.optimizers))
            parts += [lambda name=name: self._step(name) for name in order]
        if self.chance(0.5):
            zeroings = [lambda: self.add(*ZEROINGS)]
        else:
            zeroings = [lambda name=name: self._zero(name) for name in self.optimizers]
        parts = zeroings + parts if self.chance(0.5) else parts + zeroings
        parts += [lambda name=name: self.add(f"{name}.step()") for name in self.schedulers]
        if self.chance(0.15):
            parts.pop(self.random.randrange(len(parts)))
        if self.chance(0.15):
            parts.insert(self.random.randrange(len(parts)), self.random.choice(parts))
        if self.chance(0.15):
            self.random.shuffle(parts)
        for part in parts:
            if self.chance(0.25):
                self._interrupt()
            part()
        if not self.two_optimizers and self.chance(0.05):
            self._make_optimizers()

    def _zero(self, name):
        self.add(*[f"{name}.zero_grad()"] * 2, f"{name}.zero_grad(set_to_none=False)")

    def _freeze(self):
        self.add(self.random.choice(FREEZES).format(self.chance(0.5)))

    def _backward(self):
        forward = self.random.choice(
            ["net({batch})"] * 5
            + [
                "net({batch}) + net(7) / 2",
                "checkpoint(lambda: net({batch}), use_reentrant=False)",
                "checkpoint(lambda x: x * net({batch}), ONE, use_reentrant=True)",
            ]
        )
        if self.has_matrix and self.chance(0.1):
            forward += " + " + self.random.choice(REGULARISERS)
        self.add(
            f"with torch.autocast('cpu'): loss = {forward}"
            if self.autocast
            else f"loss = {forward}"
        )
        if "checkpoint" not in forward and self.chance(0.15):
            self.random.choice([self._freeze, lambda: self.add(*ZEROINGS)])()
        loss = "scaler.scale(loss)" if self.scaled else "loss"
        if "use_reentrant=True" in forward or self.chance(0.75):
            self.add(f"{loss}.backward()")
            return
        self.add(
            f"{loss}.backward(retain_graph=True); {loss}.backward()",
            f"if users.requires_grad: {loss}.backward(inputs=[users])",
            f"if model.head.bias.requires_grad: {loss}.backward(inputs=[model.head.bias])",
            f"{loss}.backward(inputs=[ONE, *trainable(model.features)])",
            "ps = [ONE, *trainable(model)]\n"
            f"for p, g in zip(ps, torch.autograd.grad({loss}, ps, allow_unused=True)): p.grad = g",
        )

    def _edit_gradients(self):
        if self.two_optimizers and self.chance(0.3):
            self.add("sparse.clip_grad_norm_(0.1, model.parameters())")
        else:
            self.add(*GRADIENT_EDITS, *(MATRIX_GRADIENT_EDITS if self.has_matrix else []))

    def _step(self, name):
        closure = f"{name}.step(lambda: ({name}.zero_grad(), net({{batch}}).backward(), 7)[2])"
        self.add(*[f"{name}.step()"] * 9, closure, earns=self._step_earns)

    def _scaled_step(self):
        order = self.random.sample(self.optimizers, len(self.optimizers))
        # The scaler refuses an optimizer that has no gradient.
        self.add(f"busy = [o for o in [{', '.join(order)}] if has_gradients(o)]")
        if self.chance(0.5):
            self.add("for o in busy: scaler.unscale_(o)")
            self._edit_gradients()
        self.add("for o in busy: scaler.step(o)", earns=self._step_earns)
        self.add("if busy: scaler.update()")
        self.add("scaler.get_scale()")

    def _interrupt(self):
        kind = self.random.choice(["freeze"] * 4 + ["aside"] * 4 + ["matrix"] * 3 + ["other"])
        name = self.random.choice(self.optimizers)
        if kind == "freeze":
            self._freeze()
        elif kind == "matrix" and self.has_matrix:
            self.add(*MATRIX_USES)
        elif kind != "other":
            self.add(*ASIDES)
        elif self.chance(0.88):
            self.add(
                f"for group in {name}.param_groups: group['lr'] = group['lr'] * 0.5",
                f"{name}.load_state_dict(copy.deepcopy({name}.state_dict()))",
            )
        else:
            self.add("best, state = copy.deepcopy(model), copy.deepcopy(model.state_dict())")
            self._copied_at = len(self.lines)

    def _use_copy(self):
        """It is refused only if the rows may have changed since."""
        since = "\n".join(line.text for line in self.lines[self._copied_at :])
        may_differ = ".step(" in since or any(use in since for use in MATRIX_USES)
        earns = r"embank\.torch\.(save|load)" if may_differ else None
        self.add("best({batch}).item()", "model.load_state_dict(state)", earns=earns)
