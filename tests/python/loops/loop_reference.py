"""torch's optimizers, changed in just the ways that embank's docs state for a table."""

import types

import torch

KINDS = ["SGD", "Adagrad", "Adam", "AdamW", "SparseAdam", "RMSprop"]


class Reference:
    """Makes the optimizers for a model whose `weights` stand for tables.

    `stated` is the tables' own optimizer, as a name in torch.optim and its arguments. With
    `two_optimizers` the tables belong to `table_optimizer` alone.
    """

    def __init__(self, weights, stated, two_optimizers):
        self.weights, self.stated, self.two_optimizers = weights, stated, two_optimizers
        self.own = {weight: self._stated([weight]) for weight in weights} if stated else {}
        self.optim = types.SimpleNamespace(**{kind: self._subclass(kind) for kind in KINDS})

    def table_optimizer(self, model):
        """What `embank.torch.Optimizer` does: it consumes the gradients, after an overflow too."""
        kind, options = self.stated or ("SGD", {"lr": 0.01})
        weights = self.weights

        class Consuming(getattr(torch.optim, kind)):
            _step_supports_amp_scaling = True

            def step(self, closure=None):
                loss = closure and closure()
                if unscale(self, weights):
                    self.grad_scale = self.found_inf = None
                    step_named_rows(self, super().step, weights)
                self.zero_grad()
                return loss

            def clip_grad_norm_(self, max_norm, parameters):
                return torch.nn.utils.clip_grad_norm_(parameters, max_norm)

            def zero_grad(self, set_to_none=True):
                super().zero_grad()

        return Consuming(weights, **options)

    def _stated(self, weights):
        kind, options = self.stated
        return getattr(torch.optim, kind)(weights, **options)

    def _subclass(self, kind):
        reference = self

        class Subclass(getattr(torch.optim, kind)):
            def add_param_group(self, group):
                super().add_param_group(group)
                group["first_lr"] = float(group["lr"])
                if reference.two_optimizers:
                    group["params"] = [p for p in group["params"] if not reference.is_table(p)]

            def step(self, closure=None):
                loss = closure and closure()
                reference.step(self, super().step)
                return loss

        return Subclass

    def is_table(self, parameter):
        return any(parameter is weight for weight in self.weights)

    def step(self, optimizer, step):
        held = {p: g for g in optimizer.param_groups for p in g["params"] if self.is_table(p)}
        if not self.stated:
            step_named_rows(optimizer, step, held)
            return
        gradients = {weight: weight.grad for weight in held}
        for weight, group in held.items() if unscale(optimizer, held) else ():
            own = self.own[weight]
            scale = group["lr"] / group.get("max_lr", group["first_lr"])
            own.param_groups[0]["lr"] = own.defaults["lr"] * scale
            own.param_groups[0]["maximize"] = group.get("maximize", False)
            step_named_rows(own, own.step, [weight])
        for weight in held:
            weight.grad = None
        step()
        for weight, gradient in gradients.items():
            weight.grad = gradient


def unscale(optimizer, weights):
    """Does what GradScaler leaves to a fused optimizer. Returns whether the step is to be made."""
    if getattr(optimizer, "found_inf", False):
        return False
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        for weight in weights:
            if weight.grad is not None:
                weight.grad /= scale
    return True


def step_named_rows(optimizer, step, weights):
    """Calls `step`, and then puts back the rows that no batch named, with their state."""
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    before = {weight: _matrices(optimizer, weight) for weight in gradients}
    before = {weight: {k: v.clone() for k, v in each.items()} for weight, each in before.items()}
    if isinstance(optimizer, torch.optim.SparseAdam):
        for weight, gradient in gradients.items():
            weight.grad = gradient.to_sparse(1)
    step()
    first = optimizer.defaults.get("initial_accumulator_value", 0.0)
    for weight, gradient in gradients.items():
        weight.grad = gradient
        unnamed = (gradient == 0).all(dim=1)
        for name, matrix in _matrices(optimizer, weight).items():
            matrix[unnamed] = before[weight][name][unnamed] if name in before[weight] else first


def _matrices(optimizer, weight):
    state = {"weight": weight.detach(), **optimizer.state.get(weight, {})}
    return {name: value for name, value in state.items() if getattr(value, "ndim", 0) == 2}
