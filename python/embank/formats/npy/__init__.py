"""NumPy's formats: one .npy file, an .npz archive, or a folder of .npy files."""

from pathlib import Path

from embank.formats._files import to_file_name

NOTES_FILE = "embank.json"


def npy_path(folder: Path, key: str) -> Path:
    return folder / f"{to_file_name(key)}.npy"
