"""One of torch's own optimizers over a converted model on a GPU, against torch.nn on the CPU."""

import pytest
import torch
from torch import nn

import embank
from cuda_checks import assert_close, host_trips
from embank.torch import convert
from torch_twins import ALL, DIM, LR, ROWS, batches


class Model(nn.Module):
    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.tags = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
        self.head = nn.Linear(DIM, ROWS)
        if tied:
            self.head.weight = self.items.weight

    def forward(self, ids):
        return self.head(self.items(ids[:, 0]) * self.tags(ids)).square().mean()


def assert_alike(store, cuda, step, tied=False):
    """`step(model, optimizer, ids)` gives the same results on both, and trains them alike."""
    ours = convert(Model(tied), store, embank.SGD(LR)).to(cuda)
    results = []
    for model, device in (ours, cuda), (Model(tied), "cpu"):
        optimizer = torch.optim.SGD(model.parameters(), LR)
        values = [step(model, optimizer, ids.to(device)) for ids in batches(3)]
        values += [model.items(ALL.to(device)), model.tags(ALL.view(-1, 1).to(device))]
        results.append([each.detach().cpu() for each in values])
    assert_close(*results)


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_stays_on_the_gpu(shared_store, cuda, tied):
    def step(model, optimizer, ids):
        with host_trips(0):
            optimizer.zero_grad()
            (loss := model(ids)).backward()
            optimizer.step()
        return loss

    assert_alike(shared_store, cuda, step, tied)


@pytest.mark.parametrize("tied", [False, True])
def test_torchs_own_clipping(shared_store, cuda, tied):
    def step(model, optimizer, ids):
        optimizer.zero_grad(set_to_none=False)
        model(ids).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm

    assert_alike(shared_store, cuda, step, tied)


def test_grad_scaler_skips_an_overflow(shared_store, cuda):
    scalers = {kind: torch.amp.GradScaler(kind, init_scale=1024.0) for kind in ("cuda", "cpu")}

    def step(model, optimizer, ids):
        scaler = scalers[ids.device.type]
        optimizer.zero_grad()
        scaler.scale(model(ids) * (torch.inf if scaler.get_scale() == 1024 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        return torch.tensor(scaler.get_scale())

    assert_alike(shared_store, cuda, step)


def test_the_weight_and_its_gradient_are_edited(shared_store, cuda):
    def step(model, optimizer, ids):
        weight = model.items.weight
        optimizer.zero_grad()
        model(ids).backward()
        weight.grad[:, 1] = 0
        optimizer.step()
        weight.data[2:4] *= 0.5
        return weight.detach().clone()

    assert_alike(shared_store, cuda, step)
