"""ElasticDL's checkpoints. What is written is read back by protobuf itself."""

import hashlib

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import embank
from checks import noise
from formats import (
    CASES,
    ODD_IDS,
    assert_same,
    case,
    checkpoint_of,
    contents,
    copy_of_case,
    cut,
    expected,
    exported,
    imported,
    refusal,
)

MESSAGES = {
    "Dim": {1: "size INT64"},
    "Shape": {2: "dims Dim*"},
    "Tensor": {1: "dtype INT32", 2: "shape Shape", 4: "content BYTES"},
    "Rows": {1: "values Tensor", 2: "ids INT64*"},
    "Info": {1: "name STRING", 2: "dim INT64", 3: "initializer STRING", 4: "dtype INT32"},
    "Dense": {1: "key STRING", 2: "value Tensor"},
    "Table": {1: "key STRING", 2: "value Rows"},
    "Model": {1: "version INT32", 2: "infos Info*", 3: "dense Dense*", 4: "tables Table*"},
}


def model_class():
    file = descriptor_pb2.FileDescriptorProto(name="model.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        added = file.message_type.add(name=name)
        for number, (field, kind) in zip(fields, map(str.split, fields.values()), strict=True):
            label, kind = "REPEATED" if "*" in kind else "OPTIONAL", kind.rstrip("*")
            typed = f"type_name: '.{kind}'" if kind in MESSAGES else f"type: TYPE_{kind}"
            text = f"name: '{field}' number: {number} label: LABEL_{label} {typed}"
            text_format.Parse(text, added.field.add())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = model_class()


def array_of(tensor):
    assert tensor.dtype == 1
    return np.frombuffer(tensor.content, "<f4").reshape([dim.size for dim in tensor.shape.dims])


def read_with_protobuf(folder, count, version):
    names = [f"variables-{index}-of-{count}.ckpt" for index in range(count)]
    assert sorted(file.name for file in folder.iterdir()) == sorted(names)
    arrays, tables = {}, {}
    for index, name in enumerate(names):
        model = Model.FromString((folder / name).read_bytes())
        assert model.version == version
        assert [info.name for info in model.infos] == [table.key for table in model.tables]
        for dense in model.dense:
            assert int(hashlib.sha256(dense.key.encode()).hexdigest(), 32) % count == index
            arrays[f"dense/{dense.key}"] = array_of(dense.value)
        for table in model.tables:
            assert all(id % count == index for id in table.value.ids)
            rows = zip(table.value.ids, array_of(table.value.values), strict=True)
            tables.setdefault(table.key, {}).update(rows)
    for name, rows in tables.items():
        arrays[f"{name}/ids"] = np.array(sorted(rows))
        arrays[f"{name}/rows"] = np.array([rows[id] for id in sorted(rows)])
    return arrays


@pytest.mark.parametrize("shards", [None, 1, 2, 12])
def test_it_is_written_for_any_number_of_shards(shards, tmp_path):
    first = imported("elasticdl", case("elasticdl"), tmp_path / "first")
    exported("elasticdl", first, tmp_path / "out", shards=shards)
    folder = tmp_path / "out" / "version-100"
    assert_same(read_with_protobuf(folder, shards or 3, 100), expected("elasticdl"))
    infos = Model.FromString(next(folder.iterdir()).read_bytes()).infos
    assert [info.initializer for info in infos] == ["uniform", "normal"]
    assert_same(contents(imported("elasticdl", folder, tmp_path / "second")), expected("elasticdl"))


def test_ids_of_every_length_cross_the_ends_of_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("embank.formats.elasticdl._shard._PACKED_BYTES", 23)
    monkeypatch.setattr("embank.formats._tensors.BLOCK_BYTES", 100)
    ids = np.unique([*ODD_IDS, *(2**bits - less for bits in range(63) for less in (0, 1))])
    dense = {"scale": 2.0, "w": noise(1, 2, 3)}
    path = checkpoint_of(tmp_path / "data", {"t": ids}, dense)
    report = exported("elasticdl", path, tmp_path / "out", shards=3)
    folder = tmp_path / "out" / f"version-{report.version}"
    assert_same(read_with_protobuf(folder, 3, report.version), contents(path))
    assert_same(contents(imported("elasticdl", tmp_path / "out", tmp_path / "in")), contents(path))


def test_the_latest_is_the_highest_complete_version(tmp_path):
    report = imported("elasticdl", CASES / "elasticdl" / "history", tmp_path / "in")
    assert report.version == 100
    assert ["version-105/variables-1-of-3.ckpt" in each for each in report.warnings] == [True]
    assert_same(contents(report), expected("elasticdl"))
    older = imported("elasticdl", CASES / "elasticdl" / "history", tmp_path / "old", version=95)
    assert embank.Checkpoint(older).version == 95


@pytest.mark.parametrize("broken", ["broken_missing_shard", "broken_version_mismatch"])
@pytest.mark.parametrize("inside", ["", "version-100"])
def test_the_broken_fixtures_are_refused(broken, inside, tmp_path):
    with refusal(tmp_path, f"{broken}/version-100/variables-1-of-3.ckpt"):
        imported("elasticdl", CASES / "elasticdl" / broken / inside, tmp_path / "in")


def test_a_shard_cut_anywhere_is_refused(tmp_path):
    folder = copy_of_case("elasticdl", tmp_path)
    file = folder / "version-100" / "variables-1-of-3.ckpt"
    for size in reversed(range(file.stat().st_size)):
        cut(file, size)
        with refusal(tmp_path, file):
            imported("elasticdl", folder, tmp_path / "in")


def test_an_id_on_two_shards_is_refused(tmp_path):
    folder = copy_of_case("elasticdl", tmp_path) / "version-100"
    first, last = (folder / f"variables-{index}-of-3.ckpt" for index in (0, 2))
    model = Model.FromString(first.read_bytes())
    del model.dense[:]
    last.write_bytes(model.SerializeToString())
    with refusal(tmp_path, first, last):
        imported("elasticdl", folder, tmp_path / "in")


def test_a_shard_too_large_for_protobuf_is_refused(tmp_path, monkeypatch):
    path = checkpoint_of(tmp_path / "data", {"t": np.arange(100)})
    monkeypatch.setattr("embank.formats.elasticdl._writer._MAX_MESSAGE_BYTES", 1000)
    with refusal(tmp_path, "variables-0-of-1.ckpt", "--shards"):
        exported("elasticdl", path, tmp_path / "out")
    monkeypatch.setattr("embank.formats.elasticdl._writer._USUAL_SHARD_BYTES", 500)
    exported("elasticdl", path, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*/*-of-4.ckpt"))) == 4
