"""The demo from end to end: start the nodes and trainers, train, report."""

import argparse

import torch

import embank
from matrix_factorisation.errors import DemoError
from matrix_factorisation.model import MatrixFactorisation, on_embank, on_torch
from matrix_factorisation.neighbours import most_rated, nearest
from matrix_factorisation.nodes import running_nodes
from matrix_factorisation.ratings import Ratings
from matrix_factorisation.trainers import other_trainers
from matrix_factorisation.training import Plan, rmse, split, train


def run_demo(ratings: Ratings, favourite: str | None, options: argparse.Namespace) -> None:
    """`favourite` is the title whose neighbours to list; by default the most rated item's."""
    # The batches are too small to share out, and idle threads would spin on the node's cores.
    torch.set_num_threads(1)
    training, held_out = split(ratings)
    plan = Plan(training, options.epochs, options.seed)
    mean, seed, ranks = plan.mean, plan.seed, options.trainers
    scores = {"predicting the mean": rmse(lambda users, items: mean, held_out)}
    try:
        with (
            running_nodes(options.nodes, ranks) as addresses,
            embank.connect(addresses, rank=0) as store,
        ):
            print(_started(addresses, ranks), flush=True)
            model, optimizer = on_embank(store, mean, seed)
            with other_trainers(addresses, plan, ranks):
                train(model, optimizer, plan, "embank", rank=0, ranks=ranks)
            scores["embank"] = rmse(model, held_out)
            neighbours = _neighbours_report(model, ratings, favourite)
    except embank.Error as error:
        raise DemoError(f"training stopped: {error}") from None
    if options.compare:
        model, optimizer = on_torch(len(ratings.user_ids), len(ratings.item_ids), mean, seed)
        train(model, optimizer, plan, "torch.nn.Embedding")
        scores["torch.nn.Embedding"] = rmse(model, held_out)

    print(f"\nRMSE on {len(held_out.ratings):,} held-out ratings (lower is better):")
    for name, score in scores.items():
        print(f"  {name:<21}{score:.4f}")
    print(f"\n{neighbours}")


def _started(addresses: list[str], trainers: int) -> str:
    nodes = "an embank node" if len(addresses) == 1 else f"{len(addresses)} embank nodes"
    sharing = f"\n{trainers} trainers share each batch, in sync mode" if trainers > 1 else ""
    return f"Started {nodes} on {', '.join(addresses)}{sharing}"


def _neighbours_report(model: MatrixFactorisation, ratings: Ratings, favourite: str | None) -> str:
    candidates = most_rated(ratings)
    item = next((item for item in candidates if ratings.name_of(item) == favourite), candidates[0])
    lines = [
        f"Nearest to {ratings.name_of(item)}, by cosine, among the {len(candidates)} most rated:"
    ]
    for other, similarity in nearest(model, item, candidates):
        lines.append(f"  {similarity:5.2f}  {ratings.name_of(other)}")
    return "\n".join(lines)
