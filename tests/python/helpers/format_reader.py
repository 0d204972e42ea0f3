"""A reader of checkpoints that follows docs/checkpoint-format.md, and uses no embank."""

import json

import numpy as np
import safetensors
import xxhash


def read_manifest(folder):
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["format"] == "embank-checkpoint"
    assert manifest["format_version"] in (1, 2)
    assert xxhash.xxh3_64_hexdigest(text[:-20]) == manifest["xxh3"]
    return manifest


def as_array(tensor):
    if tensor["dtype"] == "BF16":
        numbers = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
    else:
        kinds = {"F32": "<f4", "F16": "<f2", "I64": "<i8", "U8": "u1", "U32": "<u4", "U64": "<u8"}
        numbers = np.frombuffer(tensor["data"], kinds[tensor["dtype"]])
    return numbers.reshape(tensor["shape"])


def read_tensors(folder, manifest, record):
    data = (folder / record["name"]).read_bytes()
    header = data[: 8 + int.from_bytes(data[:8], "little")]
    assert (len(data), xxhash.xxh3_64_hexdigest(header)) == (record["size"], record["xxh3"])
    labels = json.loads(header[8:])["__metadata__"]
    assert (labels["store"], labels["version"]) == (manifest["store"], str(manifest["version"]))
    assert labels["epoch"] == manifest["history"][-1]["epoch"]
    tensors = dict(safetensors.deserialize(data))
    for name, tensor in tensors.items():
        assert xxhash.xxh3_64_hexdigest(tensor["data"]) == labels[f"xxh3:{name}"]
    return {name: as_array(tensor) for name, tensor in tensors.items()}


def chain(folder):
    """Folders with their manifests, from the full checkpoint to this one."""
    manifest = read_manifest(folder)
    if manifest["parent"] is None:
        return [(folder, manifest)]
    links = chain(folder.parent / manifest["parent"]["directory"])
    assert links[-1][1]["id"] == manifest["parent"]["id"]
    return [*links, (folder, manifest)]


def apply_shard(rows, files):
    for tensors in files:
        for name in (name for name in tensors if name.endswith(".removed")):
            for id_ in tensors[name].tolist():
                rows.pop(id_, None)
    for tensors in files:
        for chunk in (name.removesuffix("ids") for name in tensors if name.endswith(".ids")):
            prefix = chunk + "slots."
            slots = {n.removeprefix(prefix): v for n, v in tensors.items() if n.startswith(prefix)}
            for i, id_ in enumerate(tensors[chunk + "ids"].tolist()):
                row = tensors[chunk + "rows"][i].astype("<f4").tobytes()
                rows[id_] = row, {name: values[i].tobytes() for name, values in slots.items()}


def read_state(newest):
    """What the checkpoint holds, in the form that `checks.state` gives."""
    rows_by_table_id, dense = {}, None
    for folder, manifest in chain(newest):
        for table in manifest["tables"]:
            rows = rows_by_table_id.setdefault(table["id"], {})
            for shard in table["shards"]:
                apply_shard(rows, [read_tensors(folder, manifest, f) for f in shard["files"]])
        if manifest["dense"] and manifest["dense"]["files"]:
            tensors = {}
            for file in manifest["dense"]["files"]:
                tensors |= read_tensors(folder, manifest, file)
            dense = {
                parameter["name"]: (tuple(parameter["shape"]), tensors[f"{i}.values"].tobytes())
                for i, parameter in enumerate(manifest["dense"]["parameters"])
            }
    return {
        "version": manifest["version"],
        "steps": {table["name"]: table["steps"] for table in manifest["tables"]},
        "rows": {table["name"]: rows_by_table_id[table["id"]] for table in manifest["tables"]},
        "dense": dense,
    }


def read_books(newest, name):
    """{id: (step, count)} for a table with retention. A row's count is 0."""
    links = chain(newest)
    (table_id,) = (table["id"] for table in links[-1][1]["tables"] if table["name"] == name)
    books = {}
    for folder, manifest in links:
        shards = [s for t in manifest["tables"] if t["id"] == table_id for s in t["shards"]]
        files = [read_tensors(folder, manifest, f) for shard in shards for f in shard["files"]]
        groups = [
            {
                key.partition(".")[2]: v.tolist()
                for key, v in file.items()
                if key.startswith(n + ".")
            }
            for file in files
            for n in {key.partition(".")[0] for key in file}
        ]
        for id_ in (id_ for group in groups for id_ in group.get("removed", [])):
            books.pop(id_, None)
        for group in groups:
            if "ids" in group:
                books |= {i: (s, 0) for i, s in zip(group["ids"], group["last_steps"], strict=True)}
            if "pending" in group:
                standings = zip(group["since"], group["counts"], strict=True)
                books.update(zip(group["pending"], standings, strict=True))
    return books


def read_extra(folder):
    manifest = read_manifest(folder)
    names, file = manifest["extra"]["names"], manifest["extra"]["file"]
    tensors = read_tensors(folder, manifest, file) if names else {}
    return {name: tensors[str(i)].tobytes() for i, name in enumerate(names)}
