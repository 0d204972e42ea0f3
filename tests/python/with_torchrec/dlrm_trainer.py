"""Trains TorchRec's DLRM, and goes on from its last save: dlrm_trainer.py STORE RULE.

STORE is a folder or a node's address. Each line on the standard input allows one step. After each
step it prints the step's number and its loss.
"""

import sys

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

import embank
import embank.torch

KEYS, ROWS, DIM, EXAMPLES = ["user", "item", "history", "city"], 50, 8, 32
RULES = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}
SAVE_EVERY = 4


def dlrm(device=None):
    torch.manual_seed(0)
    features = {"users": ["user"], "goods": ["item", "history"], "cities": ["city"]}
    tables = [EmbeddingBagConfig(ROWS, DIM, name, feature_names=f) for name, f in features.items()]
    collection = EmbeddingBagCollection(tables, device=device)
    return DLRMTrain(DLRM(collection, 5, [16, DIM], [16, 1]))


def batch_of(step):
    random = torch.Generator().manual_seed(step)
    lengths = torch.randint(4, (len(KEYS) * EXAMPLES,), generator=random, dtype=torch.int32)
    lengths[:EXAMPLES] = 1
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    dense = torch.randn(EXAMPLES, 5, generator=random)
    return Batch(dense, KeyedJaggedTensor(KEYS, ids, lengths=lengths), ids[:EXAMPLES] % 2)


def keyed_optimizer(model, rule):
    parameters = dict(model.named_parameters())
    return CombinedOptimizer([KeyedOptimizerWrapper(parameters, lambda each: rule(each, lr=0.05))])


def train_step(model, optimizer, step):
    optimizer.zero_grad()
    loss, _ = model(batch_of(step))
    loss.backward()
    optimizer.step()
    return loss.item()


def main(place, rule):
    with embank.connect(place) if ":" in place else embank.open(place) as store:
        model = embank.torch.convert(dlrm(), store)
        optimizer, first = keyed_optimizer(model, RULES[rule]), 0
        if state := embank.torch.load(store):
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            first = state["step"]
        for step, _ in enumerate(sys.stdin, first):
            loss = train_step(model, optimizer, step)
            if (step + 1) % SAVE_EVERY == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                embank.torch.save(store, {**state, "step": step + 1})
            print(step, repr(loss), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
