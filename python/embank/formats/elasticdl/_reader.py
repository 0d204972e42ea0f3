"""Finds the newest complete version of an ElasticDL checkpoint, and joins its shards."""

import re
from pathlib import Path

from embank.formats._files import damaged, missing
from embank.formats._source import ImportRequest, Layout, Source, is_matrix
from embank.formats._tensors import FileTensor, Tensor, joined
from embank.formats.elasticdl import INITIALIZERS, VERSION_FOLDER, shard_file_name
from embank.formats.elasticdl._shard import Shard

IMPORT_OPTIONS = ()
_FILE = re.compile(r"variables-([0-9]+)-of-([0-9]+)\.ckpt")


def read(request: ImportRequest) -> Source:
    shards = [Shard(file) for file in _files_to_read(request)]
    _check_agreement(shards)
    source = Source({}, version=shards[0].version)
    for shard in shards:
        for name, tensor in shard.dense.items():
            if name in source.tensors:
                raise damaged(shard.file, f"{name!r} is also in {source.tensors[name].file}")
            source.tensors[name] = tensor
    source.layers = {key: Layout(key) for key, each in source.tensors.items() if is_matrix(each)}
    for name, (dim, initializer) in shards[0].infos.items():
        layout = source.tables[name] = Layout(f"{name}/rows", f"{name}/ids")
        if (kind := re.sub("^random_?", "", initializer.lower())) in INITIALIZERS:
            layout.options["initializer"] = kind
        if taken := [key for key in layout.keys if key in source.tensors]:
            raise damaged(
                source.tensors[taken[0]].file, f"{taken[0]!r} is named like a table's part"
            )
        source.tensors.update(zip(layout.keys, _table(name, dim, shards), strict=True))
    initializers = {name: info[1] for name, info in shards[0].infos.items()}
    source.details = {"shards": len(shards), "initializers": initializers}
    return source


def _files_to_read(request: ImportRequest) -> list[Path]:
    folder = request.path.parent if _FILE.fullmatch(request.path.name) else request.path
    versions = {int(m[1]): f for f in folder.iterdir() if (m := VERSION_FOLDER.fullmatch(f.name))}
    if not versions:
        return _shard_files(folder)
    if request.version is not None:
        if request.version not in versions:
            raise missing(folder / f"version-{request.version}")
        return _shard_files(versions[request.version])
    passed_over: list[KeyError] = []
    for version in sorted(versions, reverse=True):
        try:
            files = _shard_files(versions[version])
        except KeyError as incomplete:
            passed_over.append(incomplete)
            continue
        for error in passed_over:
            request.report.warn(f"a newer version is passed over: {error}")
        return files
    raise passed_over[0]


def _shard_files(folder: Path) -> list[Path]:
    counts = {int(m[2]): file for file in folder.iterdir() if (m := _FILE.fullmatch(file.name))}
    if not counts:
        raise missing(folder / "variables-0-of-N.ckpt")
    if len(counts) > 1 or 0 in counts:
        names = " and ".join(sorted(file.name for file in counts.values()))
        raise damaged(folder, f"{names} are not of one checkpoint")
    files = []
    for index in range(count := min(counts)):
        files.append(folder / shard_file_name(index, count))
        if not files[-1].exists():
            raise missing(files[-1])
    return files


def _check_agreement(shards: list[Shard]) -> None:
    named = VERSION_FOLDER.fullmatch(shards[0].file.parent.name)
    versions = [shard.version for shard in shards] + ([int(named[1])] if named else [])
    usual = max(shards, key=lambda shard: versions.count(shard.version))
    fullest = max(shards, key=lambda shard: len(shard.infos))
    for shard in shards:
        if shard.version != usual.version:
            raise damaged(
                shard.file,
                f"it is of version {shard.version}, and {usual.file.name} of {usual.version}",
            )
        # A protocol buffer has no end mark, so only this shows a file cut off between two fields.
        for name in {**fullest.infos, **shard.infos, **shard.tables}:
            if name not in shard.infos or name not in shard.tables or name not in fullest.infos:
                raise damaged(
                    shard.file, f"it is cut short, or of another model: see table {name!r}"
                )


def _table(name: str, dim: int, shards: list[Shard]) -> tuple[Tensor, Tensor]:
    filled = [shard.tables[name] for shard in shards if shard.tables[name][0].height]
    for _, rows in filled:
        if rows.shape[1:] != (dim,):
            raise damaged(rows.file, f"table {name!r} has dim {dim}, but rows of {rows.shape[1:]}")
    if not filled:
        return shards[0].tables[name][0], FileTensor(shards[0].file, "float32", [0, dim], 0)
    return joined([ids for ids, _ in filled]), joined([rows for _, rows in filled])
