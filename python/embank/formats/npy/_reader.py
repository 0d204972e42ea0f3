"""Reads an .npy file, an .npz archive or a folder, and joins arrays that were saved in parts."""

import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from embank.errors import InvalidArgumentError
from embank.formats._files import NUMBERED_SHARD, check_numbered_shards, damaged, files_below
from embank.formats._importing._guessing import attach_ids, guess_tables
from embank.formats._notes import apply_notes
from embank.formats._source import ImportRequest, Source, matches
from embank.formats._tensors import Tensor, joined
from embank.formats.npy import NOTES_FILE, npy_path
from embank.formats.npy._file import (
    ArchivedTensor,
    NotNumbersError,
    join_chunks,
    read_npy,
    zip_errors,
)

IMPORT_OPTIONS = ("ids",)


def read(request: ImportRequest) -> Source:
    if request.path.is_dir():
        source = _read_folder(request)
    elif request.cleanup.enter_context(request.path.open("rb")).read(2) == b"PK":  # A zip file.
        source = _read_archive(request)
    else:
        source = Source({request.path.stem: read_npy(request.path)})
    if not source.has_notes:
        guess_tables(source, request)
    if request.ids is not None:
        attach_ids(source, request, _key_of_ids(request.ids, source))
    return source


def _read_folder(request: ImportRequest) -> Source:
    folder = request.path
    files = files_below(folder, ".npy")
    readers = {
        unquote(str(file.relative_to(folder).with_suffix(""))): partial(read_npy, file)
        for file in files
    }
    tensors, notes = _numbers(readers, request), folder / NOTES_FILE
    if not notes.exists():
        check_numbered_shards(files)
        return Source(join_chunks(_join_shards(tensors)))
    source = Source(tensors)
    apply_notes(source, request, notes.read_bytes(), notes, file_of=partial(npy_path, folder))
    return source


def _join_shards(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`NAME-0-of-2` and `NAME-1-of-2`, which come in order, become `NAME`."""
    groups: dict[str, list[Tensor]] = {}
    counts: dict[str, str | None] = {}
    for key, tensor in tensors.items():
        shard = NUMBERED_SHARD.fullmatch(f"{key}.npy")
        name, count = (shard["stem"], shard["count"]) if shard else (key, None)
        if counts.setdefault(name, count) != count:
            raise damaged(tensor.file, f"{groups[name][0].file} has the same rows of {name!r}")
        groups.setdefault(name, []).append(tensor)
    return {name: joined(shards) for name, shards in groups.items()}


def _key_of_ids(ids: str, source: Source) -> str:
    """The key that --ids means. It may name an .npy file, inside the source or outside."""
    if ids in source.tensors or not ids.endswith(".npy"):
        return ids
    for key, tensor in source.tensors.items():
        if Path(tensor.file).resolve() == Path(ids).resolve():
            return key
    if not Path(ids).exists() and (key := ids.removesuffix(".npy")) in source.tensors:
        return key
    source.tensors[ids] = read_npy(Path(ids))
    return ids


def _read_archive(request: ImportRequest) -> Source:
    with zip_errors(request.path):
        archive = request.cleanup.enter_context(zipfile.ZipFile(request.path))
        names = archive.namelist()
        notes = archive.read(NOTES_FILE) if NOTES_FILE in names else archive.comment
    if any(name.endswith(".pkl") for name in names):
        raise InvalidArgumentError(
            f"{request.path}: it holds a pickle, as from torch.save, and loading it could run any "
            f"code. Save it as safetensors instead"
        )
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    readers = {
        m.filename.removesuffix(".npy"): partial(ArchivedTensor, archive, m) for m in members
    }
    source = Source(_numbers(readers, request))
    if b"embank-notes" in notes:
        apply_notes(source, request, notes, request.path)
    return source


def _numbers(
    readers: Mapping[str, Callable[[], Tensor]], request: ImportRequest
) -> dict[str, Tensor]:
    tensors = {}
    for key, read_tensor in readers.items():
        try:
            tensors[key] = read_tensor()
        except InvalidArgumentError as error:
            if matches(request.skip, key):
                request.skipped.append(key)
            elif isinstance(error, NotNumbersError) and not key.endswith(("ids", "keys")):
                request.report.warn(f"left out: {error}")
            else:
                raise InvalidArgumentError(f"{error}. To leave it out: --skip {key}") from None
    return tensors
