"""Collections, prefetching and convert on CUDA tensors, against the same on the CPU."""

import torch

from cuda_checks import IDS, STARTS, assert_close, host_trips
from embank.torch import EmbeddingCollection, Feature, Optimizer, convert
from jagged_stand_in import KeyedJaggedTensor
from torch_twins import ALL, DIM, ROWS, batches, inputs_of, twins

FEATURES = {
    "rows": Feature("t", "none", padding_idx=0),
    "bags": Feature("t", "sqrtn"),
    "sequences": Feature("t", max_sequence_length=2, padding_idx=3),
}


def test_a_collections_step_stays_on_the_gpu(shared_store, cuda):
    ours, theirs = twins(shared_store)
    ours.model.to(cuda)
    for ids in batches(3):
        on_gpu = ids.to(cuda)
        with host_trips(0):
            loss = ours.train(on_gpu)
        assert_close(loss.cpu(), theirs.train(ids))


def test_every_kind_of_feature_trains_as_on_the_cpu(shared_store, cuda):
    def run(device, prefetched):
        collection = EmbeddingCollection(shared_store, {"t": DIM}, FEATURES)
        optimizer = Optimizer(collection)
        ids, starts = (torch.tensor(values, device=device) for values in (IDS, STARTS))
        keyed = KeyedJaggedTensor(list(FEATURES), ids, torch.tensor([2, 0, 1, 1, 3, 1]).to(device))
        outputs = []
        for inputs in dict.fromkeys(FEATURES, (ids, starts)), keyed:
            if prefetched:
                collection.prefetch(inputs)
            outputs += collection(inputs).values()
        assert {rows.device for rows in outputs} == {device}
        sum(rows.sin().sum() for rows in outputs).backward()
        optimizer.step()
        results = [rows.cpu() for rows in outputs], collection.tables["t"].pull(ALL)
        shared_store.drop_table("t")
        return results

    expected = run(torch.device("cpu"), prefetched=False)
    for prefetched in False, True:
        assert_close(run(cuda, prefetched), expected)


def test_ids_prefetched_on_the_host_serve_a_call_on_the_gpu(shared_store, cuda):
    ours, theirs = twins(shared_store)
    first, second = batches(2)
    ours.model.features.prefetch(inputs_of(second))
    ours.train(first)
    got = ours.model.features(inputs_of(second.to(cuda)))
    assert_close({k: v.cpu() for k, v in got.items()}, theirs.model.features(inputs_of(second)))


def test_a_layer_converted_on_the_gpu_answers_there(shared_store, cuda):
    weights = torch.randn(ROWS, DIM)
    layer = convert(torch.nn.Embedding.from_pretrained(weights.to(cuda)), shared_store)
    assert layer(ALL).device == cuda
    assert torch.equal(layer(ALL).cpu(), weights)
