"""The names of the variables in NVIDIA's DLRM."""

import re
from collections.abc import Sequence

FEATURE = re.compile(r"feature_([0-9]+)_([0-9]+)")
LAYER = re.compile(r"((?:bottom|top)_mlp)_(layer_[0-9]+)_(kernel|bias)")


def feature_names(sizes: Sequence[int]) -> dict[str, int]:
    return {f"feature_{index}_{size}": size for index, size in enumerate(sizes)}
