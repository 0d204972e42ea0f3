"""The nodes, and the trainers beside the demo's own rank 0. As a script, it is such a trainer."""

import contextlib
import pickle
import socket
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
def running_nodes(nodes: int = 1, trainers: int = 1) -> Iterator[list[str]]:
    """Starts nodes on free ports, and gives their addresses."""
    with contextlib.ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "demo.toml"
        lines = []
        for number in range(1, nodes + 1):
            lines += ["[[node]]", f'name = "{number}"']
            for key in ("listen", "peer") if nodes > 1 else ("listen",):
                lines.append(f'{key} = "{_reserved_address(stack)}"')
        if trainers > 1:
            lines += ["[training]", 'mode = "sync"', f"grads_to_wait = {trainers}"]
        config.write_text("\n".join(lines))
        addresses = []
        for number in range(1, nodes + 1):
            command = "embank", "serve", str(config), "--node", str(number)
            ready_line = stack.enter_context(running_module(f"demo: node {number}", *command))
            addresses.append(ready_line().split()[-1])
        yield addresses


def _reserved_address(stack: contextlib.ExitStack) -> str:
    """A node can listen on a port that is bound like this, and the kernel gives it to no other."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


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
        model = on_embank(store, plan.mean, plan.seed)
        print("ready", flush=True)
        train(model, plan, None, rank, ranks)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
