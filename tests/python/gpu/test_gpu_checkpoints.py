"""Checkpoints and logs pass between the CPU and GPUs."""

import pytest

import embank
from checks import DTYPES, OPTIMIZERS, contents, devices_of, state
from history import state_after, train, trained
from imported_table import build, expected
from imported_table import train as train_imported
from support import on_devices


def devices(store):
    return {device for name in store.tables() for device in devices_of(store.table(name))}


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(OPTIMIZERS, DTYPES * 2, strict=True)), ids=list(OPTIMIZERS)
)
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_a_checkpoint_restores_on_the_other_kind(
    embedded, config_file, name, dtype, source, target
):
    options = {"optimizer": OPTIMIZERS[name], "dtype": dtype, "device": "auto"}
    store = trained(embedded.open(on_devices(source)), **options)
    store.checkpoint()
    written = train(store, 8, 12).checkpoint()
    with embank.open(config=config_file(on_devices(target)), restore=written, shards=2) as other:
        assert (devices(store), devices(other)) == ({source}, {target})
        assert state(other) == state(store) == state(embank.Checkpoint(written))
        assert state(train(other, 12, 16)) == state_after(16, **options)


def test_a_log_replays_on_the_other_kind(embedded):
    trained(embedded.open(on_devices("cpu")), device="auto")
    for first, device in (8, "cuda:0"), (16, "cpu"):
        embedded.crash()
        store = embedded.open(on_devices(device))
        assert (devices(store), state(store)) == ({device}, state_after(first, device="cpu"))
        train(store, first, first + 8)


def test_a_restore_keeps_the_devices_of_the_running_tables(embedded):
    store = trained(embedded.open(), device="cuda:0")
    store.checkpoint()
    train(store, 8, 12).restore()
    assert (devices(store), state(store)) == ({"cuda:0"}, state_after(8))


def test_load_puts_a_gpu_table_where_the_store_would(embedded):
    written = trained(embedded.open(), device="cuda:0").checkpoint()
    with embank.open() as store:
        store.load(written)
        assert devices(store) == {"cpu"}
        assert state(store)["rows"] == state(embedded.store)["rows"]


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_an_imported_table_moves_where_create_table_asks(embedded, tmp_path, source, target):
    store = embedded.open(on_devices(source, target), restore=build(tmp_path / "imported"))
    assert source in devices(store)
    table = store.create_table("t", 4, optimizer=OPTIMIZERS["adam"], device=target)
    assert devices(store) == {target}
    assert contents(train_imported(table)) == expected(optimizer=OPTIMIZERS["adam"], device="cpu")
