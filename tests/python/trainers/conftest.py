import pytest

import embank


@pytest.fixture(params=["directory", "memory"])
def own_store(request, tmp_path):
    """With a directory it keeps the rows itself, and otherwise the trainer's files do."""
    with embank.open(tmp_path / "data" if request.param == "directory" else None) as store:
        yield store
