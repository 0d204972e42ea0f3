"""The trainers beside the demo's own process, which is rank 0. As a script, it is one of them."""

import contextlib
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import embank
from local_node import running_module
from matrix_factorisation.model import on_embank
from matrix_factorisation.training import Plan, train


@contextlib.contextmanager
def other_trainers(addresses: list[str], plan: Plan, ranks: int) -> Iterator[None]:
    """Starts ranks 1 and up, and waits until they can take their first step."""
    if ranks == 1:
        yield
        return
    with contextlib.ExitStack() as stack:
        job = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "job"
        job.write_bytes(pickle.dumps((addresses, plan, ranks)))
        starting = []
        for rank in range(1, ranks):
            trainer = running_module(f"demo: trainer {rank}", __name__, str(job), str(rank))
            starting.append(stack.enter_context(trainer))
        for ready_line in starting:
            ready_line()
        yield


def main(job: Path, rank: int) -> None:
    torch.set_num_threads(1)
    addresses, plan, ranks = pickle.loads(job.read_bytes())
    # Its first push waits for the trainer that is slowest to start.
    with embank.connect(addresses, rank=rank, timeout=120) as store:
        model, optimizer = on_embank(store, plan.mean, plan.seed)
        print("ready", flush=True)
        train(model, optimizer, plan, None, rank, ranks)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
