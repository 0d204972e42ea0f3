"""ElasticDL's checkpoint: `version-V/variables-I-of-N.ckpt`, each a protocol buffer."""

import re

VERSION_FOLDER = re.compile(r"version-([0-9]+)")
INITIALIZERS = ("zeros", "ones", "uniform", "normal", "truncated_normal")


def shard_file_name(index: int, count: int) -> str:
    return f"variables-{index}-of-{count}.ckpt"
