"""The demo from end to end: start the nodes and trainers, train, report."""

import argparse

import numpy as np
import torch

import embank
from matrix_factorisation.errors import DemoError
from matrix_factorisation.model import MatrixFactorisation, on_embank, on_torch
from matrix_factorisation.processes import other_trainers, running_nodes
from matrix_factorisation.ratings import Ratings
from matrix_factorisation.training import Plan, rmse, split, train

# An item with few ratings has barely left its random start, and would be near by chance.
CANDIDATES = 500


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
            nodes = "an embank node" if options.nodes == 1 else f"{options.nodes} embank nodes"
            print(f"Started {nodes} on {', '.join(addresses)}", flush=True)
            if ranks > 1:
                print(f"{ranks} trainers share each batch, in sync mode", flush=True)
            model = on_embank(store, mean, seed)
            with other_trainers(addresses, plan, ranks):
                train(model, plan, "embank", rank=0, ranks=ranks)
            scores["embank"] = rmse(model, held_out)
            neighbours = list_neighbours(model, ratings, favourite)
    except embank.Error as error:
        raise DemoError(f"training stopped: {error}") from None
    if options.compare:
        model = on_torch(len(ratings.user_ids), len(ratings.item_ids), mean, seed)
        train(model, plan, "torch.nn.Embedding")
        scores["torch.nn.Embedding"] = rmse(model, held_out)

    print(f"\nRMSE on {len(held_out.ratings):,} held-out ratings (lower is better):")
    for name, score in scores.items():
        print(f"  {name:<21}{score:.4f}")
    print(f"\n{neighbours}")


def list_neighbours(model: MatrixFactorisation, ratings: Ratings, favourite: str | None) -> str:
    """The ten items nearest to the title `favourite`, or else to the most rated item."""
    items = np.argsort(-np.bincount(ratings.items), kind="stable")[:CANDIDATES]
    names = [ratings.name_of(item) for item in items.tolist()]
    chosen = names.index(favourite) if favourite in names else 0
    with torch.no_grad():
        factors = model.items(torch.from_numpy(items))[:, 1:]  # Column 0 is the bias.
    cosines = torch.cosine_similarity(factors[chosen : chosen + 1], factors).tolist()
    nearest = sorted((n for n in range(len(items)) if n != chosen), key=lambda n: -cosines[n])
    title = f"Nearest to {names[chosen]}, by cosine, among the {len(items)} most rated:"
    return "\n".join([title, *(f"  {cosines[n]:5.2f}  {names[n]}" for n in nearest[:10])])
