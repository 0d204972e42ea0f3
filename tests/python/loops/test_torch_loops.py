"""Training loops that are drawn from common idioms end as on torch.nn, or in an earned error."""

import collections
import contextlib
import copy
import re
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embank
import embank.torch
from loop_drawing import STATED, Loop
from loop_models import ROWS, on_embank, on_torch, other_parameters, table_parameters
from loop_reference import Reference


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def has_gradients(optimizer):
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def names(model, optim, table_optimizer):
    """All that the lines of a loop can use."""
    return {
        "model": model,
        "optim": optim,
        "Optimizer": table_optimizer,
        "copy": copy,
        "torch": torch,
        "nn": nn,
        "lr_scheduler": torch.optim.lr_scheduler,
        "checkpoint": checkpoint,
        "ROWS": ROWS,
        "ONE": torch.ones((), requires_grad=True),
        "Wrapper": Wrapper,
        "table_parameters": table_parameters,
        "other_parameters": other_parameters,
        "has_gradients": has_gradients,
        "trainable": lambda module: [p for p in module.parameters() if p.requires_grad],
    }


def run(line, scope):
    """The value of `line`, or None if it is a statement."""
    try:
        code = compile(line.text, "<loop>", "eval")
    except SyntaxError:
        code = compile(line.text, "<loop>", "exec")
    return eval(code, scope)


def weights_of(model, tables):
    weights = [*tables, *other_parameters(model)]
    return torch.cat([each.detach().float().flatten() for each in weights])


def expectations(loop):
    """Each line's value and the weights after it, for as long as torch runs the loop soundly."""
    model = on_torch(**loop.model)
    tables = table_parameters(model)
    reference = Reference(tables, STATED.get(loop.stated), loop.two_optimizers)
    scope = names(model, reference.optim, reference.table_optimizer)
    for line in loop.lines:
        try:
            value = run(line, scope)
        except (RuntimeError, TypeError):
            return
        weights = weights_of(model, tables)
        if not weights.abs().max() < 100:
            return
        yield value, weights


def outcome(store, loop, cleanup):
    """Returns "equal", "refused", or "cut short" if torch itself did not get to the end."""
    expected = list(expectations(loop))
    options = {"optimizer": eval(loop.stated)} if loop.stated else {}
    model = on_embank(store, loop.layers, **loop.model, **options)
    tables = [store.table(handle.table) for handle in table_parameters(model)]
    scope = names(model, torch.optim, embank.torch.Optimizer)
    # Under autocast, a difference in the last bit can become one in bfloat16's last bit.
    tolerance = 2e-2 if loop.autocast else 1e-4
    cleanup.callback(model.zero_grad)  # Or the next loop's steps would find its gradients piled up.
    for number, (line, (value, weights)) in enumerate(zip(loop.lines, expected, strict=False)):
        try:
            got = run(line, scope)
            if value is not None or got is not None:
                assert_close(
                    got, value, rtol=tolerance, atol=tolerance, equal_nan=True, check_dtype=False
                )
            rows = [torch.from_numpy(table.pull(range(ROWS))) for table in tables]
            difference = (weights_of(model, rows) - weights).abs().max()
            assert difference < tolerance, f"the weights differ by {difference}"
        except Exception as error:
            if isinstance(error, embank.Error) and line.earns and re.search(line.earns, str(error)):
                return "refused"
            error.add_note(f"at line {number + 2}: {line.text}")
            raise
    return "equal" if len(expected) == len(loop.lines) else "cut short"


def check(store, seeds):
    outcomes = collections.Counter()
    for seed in seeds:
        loop = Loop(seed)
        try:
            with warnings.catch_warnings(), contextlib.ExitStack() as cleanup:
                warnings.simplefilter("ignore", UserWarning)  # torch warns of the odd orders.
                outcomes[outcome(store, loop, cleanup)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed} draws this loop:\n{loop}") from error
        for name in store.tables():
            store.drop_table(name)
    assert outcomes["equal"] >= 0.75 * len(seeds), outcomes


def test_loops_end_as_on_torch():
    with embank.open() as store:
        check(store, range(130))


@pytest.mark.long
@pytest.mark.parametrize("first", range(1000, 4000, 1000))
def test_many_more_loops(first):
    with embank.open() as store:
        check(store, range(first, first + 1000))


def test_loops_in_each_layout(store):
    check(store, range(200, 230))
