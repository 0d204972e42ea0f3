"""One rank of test_torch_distributed.py: torchrun_trainer.py FOLDER SYNC_NODE DEFAULT_NODE.

It runs each loop under DistributedDataParallel, on embank and on torch.nn, and saves the results.
Those of ranked_loops.py run on embank alone, and on a node with default settings.
"""

import datetime
import itertools
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import embank
import ranked_loops
from embank._drafts import Draft
from embank._pretrained import matrix
from embank.torch import Embedding, Optimizer, convert
from torch_twins import ALL, DIM, ROWS, batches, inputs_of, twins

RANKS = 2


def shares(count):
    return [ids[dist.get_rank() :: RANKS] for ids in batches(count)]


def plain(side):
    return [side.train(ids) for ids in shares(3)]


def empty_batches(side):
    """Rank 0's batch is empty, then rank 1's, then both."""
    empty_on = [{0}, {1}, {0, 1}, set()]
    return [
        side.train(ids[:0] if dist.get_rank() in ranks else ids)
        for ids, ranks in zip(shares(4), empty_on, strict=True)
    ]


def accumulation_and_clipping(side):
    norms = []
    for number, ids in enumerate(shares(3)):
        with side.wrapped.no_sync():
            side.wrapped(ids.flip(1)).backward()
        side.wrapped(ids[:0] if number == dist.get_rank() else ids).backward()
        norms.append(side.clip(0.1))
        side.step()
    return norms


def scaled(side, overflow, max_norm=None):
    """Rank 1 overflows in step 1, and rank 0 in step 3, when the other's batch is empty."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    scales = []
    for number, ids in enumerate(shares(7)):
        if (number, dist.get_rank()) in {(1, 1), (3, 0)}:
            loss = overflow(ids)
        else:
            loss = side.wrapped(ids[:0] if number == 3 else ids)
        side.scaled_step(scaler, loss, max_norm)
        scales.append(scaler.get_scale())
    return scales


def overflow_of_the_loss(side):
    return scaled(side, lambda ids: side.wrapped(ids) * torch.inf)


def overflow_of_rows_alone(side):
    return scaled(side, lambda ids: side.wrapped(ids, torch.inf))


def overflow_of_rows_with_clipping(side):
    return scaled(side, lambda ids: side.wrapped(ids, torch.inf), max_norm=0.1)


def evaluation_on_one_rank(side):
    losses = []
    for ids in shares(3):
        side.train(ids)
        if dist.get_rank() == 0:
            with torch.no_grad():
                losses.append(side.wrapped(ALL.view(4, 3)))
    return losses


def prefetching(side):
    losses = []
    for ids, following in itertools.pairwise(shares(4)):
        if hasattr(side.model.features, "prefetch"):
            side.model.features.prefetch(inputs_of(following))
        losses.append(side.train(ids))
    return losses


LOOPS = [
    plain,
    empty_batches,
    accumulation_and_clipping,
    overflow_of_the_loss,
    overflow_of_rows_alone,
    overflow_of_rows_with_clipping,
    evaluation_on_one_rank,
    prefetching,
]


def convert_at_once(store):
    """The ranks' weights differ, and rank 0 is late and slow."""
    assign = Draft.assign

    def slow_assign(*args):
        time.sleep(0.02)
        return assign(*args)

    model = torch.nn.Embedding.from_pretrained(torch.full((ROWS, DIM), 1.0 + dist.get_rank()))
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(0.2)
    with (
        mock.patch.object(matrix, "PART_BYTES", 1),
        mock.patch.object(Draft, "assign", slow_assign),
    ):
        return convert(model, store)(ALL)


def rows_in_own_store(name, **options):
    """Two steps on a table in an embedded store. Gives the row, or the refusal."""
    with embank.open() as store:
        layer = Embedding(store, name, 1, initializer=0.0, optimizer=embank.SGD(lr=1))
        optimizer = Optimizer(layer, **options)
        try:
            for _ in range(2):
                layer(ALL[:1]).sum().backward()
                optimizer.step()
        except embank.InvalidArgumentError as error:
            return str(error), layer.table.steps
        return layer(ALL[:1]).item(), layer.table.steps


def main(folder, sync_node, default_node):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    with embank.connect(sync_node) as store:
        results = {"convert": convert_at_once(store)}
        for kind in "collection", "converted":
            for loop in LOOPS:
                name = f"{kind}/{loop.__name__}"
                sides = twins(store, kind, DistributedDataParallel, prefix=name)
                results[name] = [(loop(side), side.weights()) for side in sides]
                results[f"{name}/steps"] = store.table(
                    sides[0].sparse.param_groups[0]["name"]
                ).steps
    with embank.connect(default_node) as store:
        results |= {name: ranked_loops.run(name, store) for name in ranked_loops.LOOPS}
    results["one name"] = rows_in_own_store("shared")
    results["sync=False"] = rows_in_own_store("shared", sync=False)
    results["own names"] = rows_in_own_store(f"of rank {dist.get_rank()}")
    torch.save(results, Path(folder) / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
