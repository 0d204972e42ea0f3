"""Writes an .npy file, an .npz archive or a folder, as the destination's name says."""

import dataclasses
import shutil
import zipfile
from pathlib import Path

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import in_numpy
from embank.formats._exporting._model import Model
from embank.formats._exporting._plans import Capabilities, ExportPlan, TablePlan
from embank.formats._exporting._row_files import Target
from embank.formats._exporting._staging import require_free, staged_file, staged_folder
from embank.formats._report import listed
from embank.formats._tensors import bytes_of
from embank.formats.npy import NOTES_FILE, npy_path
from embank.formats.npy._file import npy_bytes, npy_header, start_npy

EXPORT_OPTIONS = ("layout", "rows")
_MAX_ZIP_COMMENT = 65_535
_MANY_ARRAYS = Capabilities("when needed", floats=("float16", "float32", "float64"))
_ONE_ARRAY = dataclasses.replace(
    _MANY_ARRAYS, ids="never", slots=False, advice="export to a folder or an .npz, which keep ids"
)


def write(model: Model) -> None:
    path = model.request.path
    if path.suffix.lower() == ".npy" and not model.request.wants_folder:
        with staged_file(path) as file:
            _write_one(model, file)
    elif path.suffix.lower() == ".npz":
        with staged_file(path) as file:
            _write_archive(ExportPlan(model, _MANY_ARRAYS, in_numpy), file)
    else:
        with staged_folder(path, ".npy") as folder:
            require_free(path / NOTES_FILE)
            _write_folder(ExportPlan(model, _MANY_ARRAYS, in_numpy), folder)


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
    plan = TablePlan(model, names[0], _ONE_ARRAY)
    (part,) = plan.parts
    plan.write({part.key: Target(start_npy(file, part.dtype, part.shape))}, file.parent)
    model.report.items += plan.items()


def _write_folder(contents: ExportPlan, folder: Path) -> None:
    files = {
        part.key: start_npy(npy_path(folder, part.key), part.dtype, part.shape)
        for part in contents.parts
    }
    for plan in contents.plans:
        plan.write({part.key: Target(files[part.key]) for part in plan.parts}, folder)
    for tensor in contents.tensors:
        Path(files[tensor.key].file).write_bytes(npy_bytes(tensor.values, tensor.big_endian))
    if contents.needs_notes:
        (folder / NOTES_FILE).write_text(contents.notes)


def _write_archive(contents: ExportPlan, file: Path) -> None:
    scratch = file.with_suffix(".rows")
    with zipfile.ZipFile(file, "w") as archive:
        for plan in contents.plans:
            for key, tensor in plan.write_raw(scratch).items():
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
            archive.writestr(NOTES_FILE, contents.notes)
