"""NumPy's formats: one .npy file, an .npz archive, or a folder of .npy files."""

import dataclasses
import shutil
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import in_numpy
from embank.formats._files import (
    NUMBERED_SHARD,
    check_numbered_shards,
    damaged,
    files_below,
    from_file_name,
    to_file_name,
)
from embank.formats._guessing import attach_ids, guess_tables
from embank.formats._model import Model
from embank.formats._notes import apply_notes
from embank.formats._npy_file import (
    ArchivedTensor,
    NotNumbersError,
    join_chunks,
    npy_bytes,
    npy_header,
    read_npy,
    start_npy,
    zip_errors,
)
from embank.formats._placing import Target
from embank.formats._planning import Abilities, Contents, Plan
from embank.formats._report import listed
from embank.formats._source import Request, Source, matches
from embank.formats._staging import require_free, staged_file, staged_folder
from embank.formats._tensors import Tensor, bytes_of, joined

IMPORT_OPTIONS = ("ids",)
EXPORT_OPTIONS = ("layout", "rows")

_NOTES = "embank.json"
_MAX_ZIP_COMMENT = 65_535
_MANY_ARRAYS = Abilities("when needed", floats=("float16", "float32", "float64"))
_ONE_ARRAY = dataclasses.replace(
    _MANY_ARRAYS, ids="never", slots=False, advice="export to a folder or an .npz, which keep ids"
)


def read(request: Request) -> Source:
    if request.path.is_dir():
        source = _read_folder(request)
    elif _is_archive(request.path):
        source = _read_archive(request)
    else:
        source = Source({request.path.stem: read_npy(request.path)})
    if not source.has_notes:
        guess_tables(source, request)
    if request.ids is not None:
        attach_ids(source, request, _key_of_ids(request.ids, source))
    return source


def _read_folder(request: Request) -> Source:
    folder = request.path
    files = files_below(folder, ".npy")
    readers = {
        from_file_name(str(file.relative_to(folder).with_suffix(""))): partial(read_npy, file)
        for file in files
    }
    tensors, notes = _numbers(readers, request), folder / _NOTES
    if not notes.exists():
        check_numbered_shards(files)
        return Source(join_chunks(_join_shards(tensors)))
    source = Source(tensors)
    apply_notes(source, request, notes.read_bytes(), notes, file_of=partial(_file_of, folder))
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
    """They may be given as a file, inside the source or not."""
    if ids in source.tensors or not ids.endswith(".npy"):
        return ids
    for key, tensor in source.tensors.items():
        if Path(tensor.file).resolve() == Path(ids).resolve():
            return key
    if not Path(ids).exists() and (key := ids.removesuffix(".npy")) in source.tensors:
        return key
    source.tensors[ids] = read_npy(Path(ids))
    return ids


def _file_of(folder: Path, key: str) -> Path:
    return folder / f"{to_file_name(key)}.npy"


def _is_archive(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(2) == b"PK"


def _read_archive(request: Request) -> Source:
    with zip_errors(request.path):
        archive = request.cleanup.enter_context(zipfile.ZipFile(request.path))
        names = archive.namelist()
        notes = archive.read(_NOTES) if _NOTES in names else archive.comment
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


def _numbers(readers: Mapping[str, Callable[[], Tensor]], request: Request) -> dict[str, Tensor]:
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


def write(model: Model) -> None:
    path = model.order.path
    if path.suffix.lower() == ".npy" and not model.order.wants_folder:
        with staged_file(path) as file:
            _write_one(model, file)
    elif path.suffix.lower() == ".npz":
        with staged_file(path) as file:
            _write_archive(Contents(model, _MANY_ARRAYS, in_numpy), file)
    else:
        with staged_folder(path, ".npy") as folder:
            require_free(path / _NOTES)
            _write_folder(Contents(model, _MANY_ARRAYS, in_numpy), folder)


def _write_one(model: Model, file: Path) -> None:
    tensors = model.tensors_in(in_numpy)
    names = list(model.tables) or [tensor.name for tensor in tensors]
    if len(names) != 1:
        raise InvalidArgumentError(
            f"an .npy file holds one array, not {listed(names) or 'none'}: choose one with --only, "
            f"or export to a folder or an .npz"
        )
    if not model.tables:
        file.write_bytes(npy_bytes(tensors[0].values, tensors[0].big_endian))
        model.report.items.append(tensors[0].item())
        return
    if tensors:
        lost = listed([tensor.name for tensor in tensors])
        model.report.warn(f"left out, as an .npy file holds one array: the dense {lost}")
    plan = Plan(model, names[0], _ONE_ARRAY)
    (part,) = plan.parts
    plan.write({part.key: Target(start_npy(file, part.dtype, part.shape))}, file.parent)
    model.report.items += plan.items()


def _write_folder(contents: Contents, folder: Path) -> None:
    files = {
        part.key: start_npy(_file_of(folder, part.key), part.dtype, part.shape)
        for part in contents.parts
    }
    for plan in contents.plans:
        plan.write({part.key: Target(files[part.key]) for part in plan.parts}, folder)
    for tensor in contents.tensors:
        Path(files[tensor.key].file).write_bytes(npy_bytes(tensor.values, tensor.big_endian))
    if contents.needs_notes:
        (folder / _NOTES).write_text(contents.notes)


def _write_archive(contents: Contents, file: Path) -> None:
    scratch = file.with_suffix(".rows")
    with zipfile.ZipFile(file, "w") as archive:
        for plan in contents.plans:
            for key, tensor in plan.write_bare(scratch).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    member.write(npy_header(tensor.dtype, tensor.shape))
                    for block in tensor.blocks():
                        member.write(bytes_of(block))
            shutil.rmtree(scratch)
        for loose in contents.tensors:
            archive.writestr(f"{loose.key}.npy", npy_bytes(loose.values, loose.big_endian))
        # As a member, np.load would list the notes among the arrays.
        if contents.needs_notes and len(contents.notes) <= _MAX_ZIP_COMMENT:
            archive.comment = contents.notes.encode()
        elif contents.needs_notes:
            archive.writestr(_NOTES, contents.notes)
