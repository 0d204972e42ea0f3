"""Converted models against TorchRec's own. test_torchrec.py runs these where TorchRec loads."""

import copy
import functools
import io
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torchrec
from tensordict import TensorDict
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.modules import feature_processor_, fused_embedding_modules, mc_modules
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupStage

import embank
from checks import refused
from dlrm_trainer import RULES, batch_of, dlrm, keyed_optimizer, train_step
from embank.torch import convert, to_torch

ROWS = 20
KEYS = ["extra", "b", "shared", "a"]  # Not in the order of the tables.


def pooled(pooling=PoolingType.SUM, kind=torchrec.EmbeddingBagCollection, config=(), **options):
    config = {"pooling": pooling, **dict(config)}
    tables = [
        EmbeddingBagConfig(ROWS, 4, "one", feature_names=["a", "shared"], **config),
        EmbeddingBagConfig(ROWS, 8, "two", feature_names=["shared"], **config),
        EmbeddingBagConfig(ROWS, 4, "b", **config),
    ]
    return kind(tables, **options)


def sequences(config=(), **options):
    tables = [
        EmbeddingConfig(ROWS, 4, "one", feature_names=["a", "shared"], **dict(config)),
        EmbeddingConfig(ROWS, 4, "two", feature_names=["shared", "b"], **dict(config)),
    ]
    return torchrec.EmbeddingCollection(tables, **options)


def features(seed=0, strides=(5, 5, 5, 5), lengths=(0, 4), dtype=torch.int64, **options):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(*lengths, (sum(strides),), generator=random, dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random, dtype=dtype)
    weights = torch.rand(len(ids), generator=random)
    if len(set(strides)) > 1:
        options["stride_per_key_per_rank"] = [[stride] for stride in strides]
    return KeyedJaggedTensor(KEYS, ids, weights, lengths, **options)


def deduplicated(seed):
    examples = torch.tensor([[0, 1, 1, 0], [2, 0, 1, 2], [0, 0, 0, 0], [3, 1, 2, 0]])
    return features(seed, (2, 3, 1, 4), inverse_indices=(KEYS, examples))


def by_offsets(seed):
    batch = features(seed)
    return KeyedJaggedTensor(KEYS, batch.values(), batch.weights(), offsets=batch.offsets())


BATCHES = {
    "plain": features,
    "int32": functools.partial(features, dtype=torch.int32),
    "bags of one": functools.partial(features, lengths=(1, 2)),
    "empty bags": functools.partial(features, lengths=(0, 1)),
    "no examples": functools.partial(features, strides=(0, 0, 0, 0)),
    "offsets": by_offsets,
    "inverse indices": deduplicated,
}


def parts_of(output):
    """All that a collection's output holds, with the rows first."""
    if isinstance(output, tuple):
        output = output[0]
    if type(output) is torchrec.KeyedTensor:
        return [output.values()], [torch.tensor(output.length_per_key())], output.keys()
    assert {type(each) for each in output.values()} == {torchrec.JaggedTensor}
    rest = [(each.lengths(), each.offsets(), each.weights_or_none()) for each in output.values()]
    return [each.values() for each in output.values()], rest, list(output)


def assert_trains_like(ours, theirs, batch=features, rule=torch.optim.SGD, **tolerance):
    optimizers = [rule(model.parameters(), lr=0.1) for model in (ours, theirs)]
    for seed in range(3):
        outputs = [parts_of(model(batch(seed))) for model in (ours, theirs)]
        assert_close(outputs[0][:2], outputs[1][:2], **tolerance)
        assert outputs[0][2] == outputs[1][2]
        for (rows, _, _), optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            sum(each.sin().sum() for each in rows).backward()
            optimizer.step()
    assert_close(to_torch(ours).state_dict(), theirs.state_dict(), **tolerance)


def twins(model, store, **options):
    return convert(copy.deepcopy(model), store, **options), model


def pulls(store):
    return mock.patch.object(
        type(store), "_pull_for_layers", autospec=True, side_effect=type(store)._pull_for_layers
    )


@pytest.fixture
def local(embedded_store):
    return embedded_store


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("rule", [*RULES.values()])
def test_dlrm_follows_its_original(store, rule):
    losses = []
    for model in twins(dlrm(), store):
        optimizer = keyed_optimizer(model, rule)
        losses.append([train_step(model, optimizer, step) for step in range(60)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5, rel=0)
    assert sum(losses[0][-10:]) < sum(losses[0][:10])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    "build",
    [
        pooled,
        functools.partial(pooled, PoolingType.MEAN),
        functools.partial(pooled, is_weighted=True),
        sequences,
        functools.partial(sequences, need_indices=True),
    ],
    ids=["sum", "mean", "weighted", "sequences", "indices"],
)
def test_one_pull_gives_the_same_output(local, build, batch):
    ours, theirs = twins(build(), local)
    with pulls(local) as pull:
        ours(BATCHES[batch](0))
    assert pull.call_count == 1
    assert_trains_like(ours, theirs, BATCHES[batch])


def test_sequences_with_a_batch_size_for_each_key(local):
    batch = functools.partial(features, strides=(2, 3, 1, 4))
    assert_trains_like(*twins(sequences(), local), batch)


@pytest.mark.parametrize("build", [pooled, sequences])
def test_a_tensor_dict(local, build):
    def batch(seed):
        return TensorDict(
            {
                key: torch.nested.nested_tensor_from_jagged(each.values(), each.offsets().long())
                for key, each in features(seed).to_dict().items()
            }
        )

    assert_trains_like(*twins(build(), local), batch)


@pytest.mark.parametrize("build", [pooled, sequences])
def test_float16(local, build):
    ours, theirs = twins(build(config={"data_type": DataType.FP16}), local)
    assert_trains_like(ours, theirs, atol=5e-3, rtol=5e-3)
    assert {local.table(name).spec.dtype for name in local.tables()} == {"float16"}


def position_weighted(collection):
    processors = feature_processor_.PositionWeightedModuleCollection({"a": 4, "shared": 4})
    return FeatureProcessedEmbeddingBagCollection(collection, processors)


def test_position_weights_are_learned(store):
    assert_trains_like(*twins(position_weighted(pooled(is_weighted=True)), store))


def test_managed_collisions(local):
    collection = torchrec.EmbeddingBagCollection(
        [EmbeddingBagConfig(8, 4, "t", feature_names=["a"])]
    )
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    remap = mc_modules.MCHManagedCollisionModule(8, torch.device("cpu"), policy, 1)
    remaps = mc_modules.ManagedCollisionCollection({"t": remap}, collection.embedding_bag_configs())
    model = ManagedCollisionEmbeddingBagCollection(collection, remaps)
    assert_trains_like(*twins(model, local), lambda seed: features(seed).permute([3]))


def test_row_wise_adagrad(store):
    assert_trains_like(*twins(pooled(), store), rule=RowWiseAdagrad)


def test_names_and_accessors_stay(local):
    model = nn.ModuleDict({"bags": pooled(), "rows": sequences(need_indices=True)})
    ours, theirs = twins(model, local)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    shapes = [{n: p.shape for n, p in each.named_parameters()} for each in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert sorted(local.tables()) == sorted(name.removesuffix(".weight") for name in shapes[1])
    assert isinstance(ours.bags, torchrec.EmbeddingBagCollection)
    assert [config.name for config in ours.bags.embedding_bag_configs()] == ["one", "two", "b"]
    assert (ours.bags.is_weighted(), ours.bags.device) == (False, theirs.bags.device)
    assert (ours.rows.embedding_dim(), ours.rows.need_indices()) == (4, True)
    assert ours.rows.embedding_names_by_table() == theirs.rows.embedding_names_by_table()
    back = to_torch(ours)
    assert [type(each) for each in back.modules()] == [type(each) for each in theirs.modules()]


def test_torchrecs_state_dict_loads(local):
    ours, theirs = convert(pooled(), local), pooled()
    ours.load_state_dict(theirs.state_dict())
    assert_trains_like(ours, theirs)


def test_an_import_is_adopted_by_a_meta_model(local, tmp_path):
    theirs = pooled()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    embank.import_checkpoint("safetensors", tmp_path / "model.safetensors", tmp_path / "imported")
    served = convert(pooled(device=torch.device("meta")), embank.Checkpoint(tmp_path / "imported"))
    assert_close(served(features()).values(), theirs(features()).values())
    local.load(tmp_path / "imported")
    assert_trains_like(convert(pooled(device=torch.device("meta")), local), theirs)


def test_a_keyed_optimizer_that_makes_its_state_ahead(local):
    models = twins(dlrm(), local)
    losses = []
    for model in models:
        optimizer = keyed_optimizer(model, functools.partial(torch.optim.SGD, momentum=0.5))
        optimizer.init_state()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        losses.append([train_step(model, optimizer, 0) for _ in range(4)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_torchrecs_clipping_and_warm_up(local):
    models = twins(dlrm(), local)
    for model in models:
        optimizer = keyed_optimizer(model, torch.optim.SGD)
        optimizer = GradientClippingOptimizer(optimizer, GradientClipping.NORM, 0.05)
        losses_of(model, WarmupOptimizer(optimizer, [WarmupStage(max_iters=6, value=0.1)], lr=2))
    assert_close(to_torch(models[0]).state_dict(), models[1].state_dict())


def test_reset_parameters_draws_new_rows(local):
    ours, theirs = twins(pooled(), local)
    for model in ours, theirs:
        torch.manual_seed(1)
        model.reset_parameters()
    assert_trains_like(ours, theirs)


def test_freezing_by_name(local):
    models = twins(pooled(), local)
    for model in models:
        model.get_parameter("embedding_bags.two.weight").requires_grad = False
    assert_trains_like(*models)


def test_an_excluded_table_stays_and_the_others_are_one_pull(local):
    ours, theirs = twins(pooled(is_weighted=True), local, exclude="embedding_bags.two")
    assert type(ours.embedding_bags["two"]) is nn.EmbeddingBag
    with pulls(local) as pull:
        ours(features())
    assert pull.call_count == 1
    assert_trains_like(ours, theirs)


def test_an_excluded_collection_stays(local):
    model = convert(nn.ModuleList([pooled(), pooled()]), local, exclude="0")
    assert type(model[0]) is torchrec.EmbeddingBagCollection
    assert len(local.tables()) == 3


class Doubled(torchrec.EmbeddingBagCollection):
    def forward(self, features):
        output = super().forward(features)
        return torchrec.KeyedTensor(output.keys(), output.length_per_key(), output.values() * 2)


def test_a_subclass_keeps_its_forward(local):
    ours, theirs = twins(pooled(kind=Doubled), local)
    with pulls(local) as pull:
        ours(features())
    assert pull.call_count == 1
    assert_trains_like(ours, theirs)
    assert type(to_torch(ours)) is Doubled


def test_a_hook_on_a_table_runs(local):
    models = twins(pooled(), local)
    for model in models:
        model.embedding_bags["one"].register_forward_hook(lambda _, __, rows: rows + 1)
    assert_trains_like(*models)


@pytest.mark.parametrize("kind", [torchrec.EmbeddingBagCollection, Doubled])
def test_a_pickle(serve, connect, kind):
    ours, theirs = twins(pooled(kind=kind), connect(serve()))
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is type(ours)
    assert_close(loaded(features()).values(), theirs(features()).values())


def test_a_compiled_model(local):
    ours, theirs = twins(dlrm(), local)
    compiled = torch.compile(ours, backend="eager")
    assert_close(compiled(batch_of(0))[0], theirs(batch_of(0))[0])


def test_a_trace_is_refused(local):
    with pytest.raises(embank.InvalidArgumentError, match="to_torch"):
        torchrec.fx.symbolic_trace(convert(pooled(), local))


@pytest.mark.parametrize("build", [pooled, sequences])
def test_a_prefetch_serves_the_call(store, build):
    ours, theirs = twins(build(), store)
    with pulls(store) as pull:
        ours.prefetch(features())
        assert_close(parts_of(ours(features()))[0], parts_of(theirs(features()))[0])
    assert pull.call_count == 1


def test_the_batch_may_be_edited_before_the_step(local):
    ours, theirs = twins(pooled(is_weighted=True), local)
    for model in ours, theirs:
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), features()
        model(batch).values().sum().backward()
        for tensor in batch.values(), batch.lengths(), batch.weights():
            tensor.zero_()
        optimizer.step()
    assert_close(to_torch(ours).state_dict(), theirs.state_dict())


@pytest.mark.parametrize("build", [pooled, sequences])
@pytest.mark.parametrize(
    ("config", "initializer"),
    [
        ({}, embank.Uniform(-(ROWS**-0.5), ROWS**-0.5)),
        ({"weight_init_min": 1, "weight_init_max": 3}, embank.Uniform(1, 3)),
        ({"init_fn": functools.partial(nn.init.normal_, std=0.25)}, embank.Normal(0, 0.25)),
    ],
)
def test_the_meta_device(local, build, config, initializer):
    model = convert(build(config=config, device=torch.device("meta")), local)
    assert [local.table(name).spec.initializer for name in local.tables()][-1] == initializer
    assert model.device == torch.device("cpu")
    model.reset_parameters()
    assert not any(len(local.table(name)) for name in local.tables())
    theirs = to_torch(model)
    assert theirs.device == torch.device("cpu")
    assert_trains_like(model, theirs)


def test_a_table_too_large_for_memory(local):
    table = EmbeddingBagConfig(10**12, 64, "t", feature_names=["a"])
    model = convert(torchrec.EmbeddingBagCollection([table], device=torch.device("meta")), local)
    _apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), {"lr": 0.1})
    batch = KeyedJaggedTensor(["a"], torch.tensor([10**12 - 1]), lengths=torch.tensor([1]))
    model(batch).values().sum().backward()
    assert_close(model(batch).values(), torch.full((1, 64), -0.1))


def test_an_unknown_init_fn_needs_an_initializer(local):
    model = pooled(config={"init_fn": nn.init.eye_}, device=torch.device("meta"))
    with refused(local, match="initializer="):
        convert(model, local)
    convert(model, local, initializer=embank.Zeros())
    assert not model(features()).values().any()


def in_backward(model, rule=RowWiseAdagrad):
    _apply_optimizer_in_backward(rule, model.model.sparse_arch.parameters(), {"lr": 0.05})
    return model


def dense_optimizer(model):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    return KeyedOptimizerWrapper(dense, lambda each: torch.optim.SGD(each, lr=0.05))


def losses_of(model, optimizer):
    return [train_step(model, optimizer, step) for step in range(8)]


@pytest.mark.parametrize("rule", [torch.optim.SGD, RowWiseAdagrad])
@pytest.mark.parametrize("converted_first", [False, True])
def test_an_optimizer_in_backward(store, converted_first, rule):
    theirs = in_backward(dlrm(), rule)
    if converted_first:
        ours = in_backward(convert(dlrm(), store), rule)
    else:
        ours = convert(in_backward(dlrm(), rule), store)
    expected = losses_of(theirs, dense_optimizer(theirs))
    assert losses_of(ours, dense_optimizer(ours)) == pytest.approx(expected, abs=1e-5)
    assert_close(to_torch(ours).state_dict(), theirs.state_dict())
    version = store.version
    train_step(ours, dense_optimizer(ours), 0)
    assert store.version == version + 1


@pytest.mark.parametrize("tables_in_backward", [False, True])
def test_distributed_model_parallel_leaves_the_tables_in_the_store(
    local, one_rank, tables_in_backward
):
    ours, theirs = (in_backward(dlrm()) if tables_in_backward else dlrm() for _ in range(2))
    wrapped = DistributedModelParallel(convert(ours, local), device=torch.device("cpu"))
    optimizer = CombinedOptimizer([wrapped.fused_optimizer, dense_optimizer(wrapped)])
    expected = losses_of(theirs, dense_optimizer(theirs))
    assert losses_of(wrapped, optimizer) == pytest.approx(expected, abs=1e-5)
    assert_close(to_torch(ours).state_dict(), theirs.state_dict())
    wrapped.load_state_dict(wrapped.state_dict())


def test_a_train_pipeline(local, one_rank):
    theirs, cpu = in_backward(dlrm()), torch.device("cpu")
    ours = DistributedModelParallel(convert(in_backward(dlrm()), local), device=cpu)
    pipeline, batches = (
        TrainPipelineSparseDist(ours, dense_optimizer(ours), cpu),
        map(batch_of, range(8)),
    )
    losses = [pipeline.progress(batches)[0].item() for _ in range(8)]
    assert losses == pytest.approx(losses_of(theirs, dense_optimizer(theirs)), abs=1e-5)


def train_as_rank(rank, folder, address):
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    with embank.connect(address) as store:
        model = convert(in_backward(dlrm()), store)
        wrapped = DistributedModelParallel(model, device=torch.device("cpu"))
        optimizer = dense_optimizer(wrapped)
        for step in range(4):
            train_step(wrapped, optimizer, 2 * step + rank)
        torch.save(to_torch(model).state_dict(), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_train_like_one_process(serve, tmp_path):
    torch.multiprocessing.spawn(train_as_rank, (tmp_path, serve().address), nprocs=2)
    theirs = in_backward(dlrm())
    optimizer = dense_optimizer(theirs)
    for step in range(4):
        optimizer.zero_grad()
        (sum(theirs(batch_of(2 * step + rank))[0] for rank in range(2)) / 2).backward()
        optimizer.step()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), theirs.state_dict())


def test_a_wrapper_does_not_shard_the_collection_in_it(local, one_rank):
    ours, theirs = twins(position_weighted(pooled(is_weighted=True)), local)
    wrapped = DistributedModelParallel(ours, device=torch.device("cpu"), init_data_parallel=False)
    assert_trains_like(wrapped.module, theirs)
    late = position_weighted(convert(pooled(is_weighted=True), local, prefix="late."))
    with pytest.raises(embank.InvalidArgumentError, match="Convert the whole model"):
        DistributedModelParallel(late, device=torch.device("cpu"))


def fused():
    kind = fused_embedding_modules.FusedEmbeddingBagCollection
    return kind(pooled().embedding_bag_configs(), torch.optim.SGD, {"lr": 0.1})


def quantized():
    return torchrec.quant.EmbeddingBagCollection(
        pooled().embedding_bag_configs(), False, torch.device("cpu")
    )


def sharded():
    return DistributedModelParallel(pooled(), device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (fused, "before it is fused or quantized"),
        (quantized, "before it is fused or quantized"),
        (sharded, "before DistributedModelParallel"),
        (functools.partial(pooled, PoolingType.MEAN, is_weighted=True), "PoolingType.SUM"),
    ],
)
def test_what_cannot_be_converted_is_refused(local, one_rank, build, cause):
    model = nn.ModuleDict({"plain": pooled(), "other": build()})
    with refused(local, match=cause):
        convert(model, local)
    assert type(model.plain) is torchrec.EmbeddingBagCollection
    convert(model, local, exclude="other")
    assert len(local.tables()) == 3


def test_a_bad_batch_is_refused(local):
    model, good = convert(pooled(is_weighted=True), local), features()
    ids, weights, lengths = good.values(), good.weights(), good.lengths()
    for batch, cause in [
        (good.permute([0, 1, 2]), r"lacks the features \['a'\]"),
        (KeyedJaggedTensor(KEYS, ids, lengths=lengths), "has no weights"),
        (KeyedJaggedTensor(KEYS, ids, weights[1:], lengths), "weights for"),
        (KeyedJaggedTensor(KEYS, ids.float(), weights, lengths), "integers"),
        (KeyedJaggedTensor(KEYS, ids + ROWS, weights, lengths), "vocabulary"),
        ({"a": ids}, "must be a KeyedJaggedTensor"),
    ]:
        with refused(local, match=cause):
            model(batch)
