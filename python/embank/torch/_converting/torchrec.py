"""What `convert` and `to_torch` do for TorchRec's modules, and for no others.

A collection holds a plain `nn.EmbeddingBag` or `nn.Embedding` for each table, which is swapped like
any other layer. The collection itself stays the same object, with its names, hooks and accessors,
and only its class changes, to a subclass that pulls once for all its layers.

TorchRec's classes are looked up in `sys.modules`: a model that holds one has imported it.
"""

import functools
import sys
from collections.abc import Container
from typing import Any, cast

from torch import nn

import embank
from embank.torch._converting.init_fn import initializer_like
from embank.torch._converting.torchrec_forward import OnePull, PooledPull, SequencePull
from embank.torch._layer import Layer, layers_of

_COLLECTIONS = "torchrec.modules.embedding_modules"
_PULLS: dict[str, type[OnePull]] = {
    "EmbeddingBagCollection": PooledPull,
    "EmbeddingCollection": SequencePull,
}


class _Converted:
    """Marks a subclass made here. TorchRec finds sharders by exact type, so it has none for one."""

    _torchrec_class: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot find a class by its name if it was made at run time.
        return _blank, (self._torchrec_class,), self.__getstate__()


def check(model: nn.Module, kept: Container[nn.Module]) -> None:
    """Refuses the modules of TorchRec that cannot be converted, unless they are to be `kept`."""
    if _COLLECTIONS not in sys.modules:
        return
    for path, module in model.named_modules():
        if module not in kept and (cause := _obstacle(module, kept)):
            raise embank.InvalidArgumentError(
                f"module {path!r} cannot be converted: {cause}. To leave it, pass "
                f"exclude=[{path!r}]"
            )


def initializers(model: nn.Module) -> dict[nn.Module, embank.Initializer | str]:
    """What each meta-device layer of a collection starts from, or else why that is not known."""
    return {
        layer: initializer_like(config.init_fn, layer.weight)
        for module in model.modules()
        for config, layer in _tables(module)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        and not isinstance(layer, Layer)
        and layer.weight.is_meta
    }


def join(model: nn.Module) -> None:
    """Makes each collection whose layers were swapped pull once for all of them."""
    for module in model.modules():
        # A wrapper such as EmbeddingTower has a sharder that would shard the collection inside it.
        is_wrapper = type(module).__module__.startswith("torchrec.modules.")
        if isinstance(module, _Converted) or not (is_wrapper or _pull_of(module)):
            continue
        if layers_of(module):
            module.__class__ = _converted(cast(type, type(module)))


def restore(model: nn.Module) -> None:
    """Gives TorchRec's classes back to a model whose layers are torch's again."""
    for module in model.modules():
        if isinstance(module, _Converted):
            device = module.device if isinstance(module, OnePull) else None
            module.__class__ = module._torchrec_class
            if device is not None:
                vars(module)["_device"] = device


def _is_a(module: nn.Module, source: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(source), name, ()))


def _pull_of(module: nn.Module) -> type[OnePull] | None:
    return next((pull for name, pull in _PULLS.items() if _is_a(module, _COLLECTIONS, name)), None)


def _tables(module: nn.Module) -> list[tuple[Any, nn.Module]]:
    pull = _pull_of(module)
    return [] if pull is None else pull.tables_of(module)


def _obstacle(module: nn.Module, kept: Container[nn.Module]) -> str | None:
    if _is_a(module, "torchrec.distributed.types", "ShardedModule"):
        return "it is sharded already. Convert the model before DistributedModelParallel wraps it"
    pull = _pull_of(module)
    if pull is None and any(_is_a(module, _COLLECTIONS, f"{name}Interface") for name in _PULLS):
        return (
            f"this {type(module).__name__} keeps its rows in a form of its own. Convert a plain "
            "EmbeddingBagCollection or EmbeddingCollection, before it is fused or quantized"
        )
    if pull is PooledPull and vars(module)["_is_weighted"]:
        for config, layer in _tables(module):
            # FBGEMM divides such a bag by its length and embank by its weights. torch refuses it.
            if isinstance(layer, nn.EmbeddingBag) and layer.mode != "sum" and layer not in kept:
                return f"it is weighted, so its table {config.name!r} must use PoolingType.SUM"
    return None


@functools.cache
def _converted(original: type) -> type[nn.Module]:
    bases: tuple[type, ...] = (original, _Converted)
    for name, pull in _PULLS.items():
        collection = getattr(sys.modules[_COLLECTIONS], name)
        if original is collection:
            bases = (pull, *bases)
        elif issubclass(original, collection):
            # In this order a user's own forward still runs, and its super().forward is ours.
            bases = (original, _converted(collection))
    return type(original.__name__, bases, {"_torchrec_class": original, "__module__": __name__})


def _blank(original: type) -> nn.Module:
    return object.__new__(_converted(original))
