"""Keeps the code and the attributes of a subclass of `nn.Embedding` or `nn.EmbeddingBag`.

Its layer gets a class that has the subclass first, then embank's layer, and then torch's. So the
subclass's own `forward` still runs, and its `super().forward` pulls the rows.
"""

import functools
from typing import Any, cast

from torch import nn

from embank.torch._embedding import Embedding
from embank.torch._embedding_bag import EmbeddingBag
from embank.torch._table_layer import TableLayer

_MEMBERS = ("_parameters", "_buffers", "_modules")
# The options of torch's layers, which embank's have in a form of their own.
_OPTIONS = frozenset(
    """num_embeddings embedding_dim padding_idx max_norm norm_type scale_grad_by_freq sparse mode
    include_last_offset""".split()  # noqa: SIM905
)
# What embank's layers put into their instances.
_STATE = frozenset(("store", "table", "tables", "dims", "handles", "max_sequence_length"))
MODULE_STATE = frozenset(vars(nn.Module()))


class _Kept:
    original_class: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot find a class by its name if it was made at run time.
        return _blank, (self.original_class,), dict(vars(self))


def obstacle(layer: nn.Module) -> str | None:
    """Why the class or the attributes of a torch layer cannot be kept."""
    ours, torchs = _kinds(type(layer))
    taken = _STATE.union(dir(ours)).difference(dir(torchs), _OPTIONS)
    members = (name for kind in _MEMBERS for name in vars(layer)[kind])
    if clashes := taken.intersection([*_own_names(layer), *members, *dir(type(layer))]):
        return f"its attribute {min(clashes)!r} has a meaning of its own in embank's layers"
    return None


def is_kept_hook(hook: Any) -> bool:
    """transformers adds this one for gradient checkpointing. It only looks at the output."""
    return getattr(hook, "__name__", None) == "make_inputs_require_grads"


def rebuild(layer: Any, kind: type[TableLayer], *args: Any, **options: Any) -> Any:
    """Makes the object `layer` a new layer of this `kind`. If that fails, it stays as it was."""
    before = type(layer), vars(layer)
    try:
        layer.__dict__, layer.__class__ = {}, kind
        kind.__init__(layer, *args, **options)
    except BaseException:
        layer.__class__, layer.__dict__ = before
        raise
    return layer


def keep_own_parts(old: nn.Module, new: TableLayer) -> None:
    """Gives `new` the attributes, other parameters, buffers and submodules of `old`.

    It stays an instance of the class of `old` if that is a subclass.
    """
    names = _own_names(old)
    if type(old) not in (nn.Embedding, nn.EmbeddingBag):
        new.__class__ = _converted(cast(Any, type(old)))
    vars(new).update(norm_type=old.norm_type, sparse=old.sparse)
    vars(new).update({name: vars(old)[name] for name in names}, _kept_names=names)
    for kind in _MEMBERS:
        vars(new)[kind].update({k: v for k, v in vars(old)[kind].items() if k != "weight"})
    new._forward_hooks = old._forward_hooks  # The same dict, so that a hook can still be removed.
    new._non_persistent_buffers_set.update(old._non_persistent_buffers_set)


def own_parts(layer: nn.Module) -> dict[str, Any]:
    """The attributes that `keep_own_parts` or the program gave to one of embank's layers."""
    # A copy of what `layer.compile()` made would go on calling this layer.
    kept = set(vars(layer).get("_kept_names", ())) - {"_compiled_call_impl"}
    names = (name for name in _own_names(layer) if name in kept or not name.startswith("_"))
    return {name: vars(layer)[name] for name in names if name not in _STATE}


def original_class(layer: nn.Module) -> type[nn.Module] | None:
    return layer.original_class if isinstance(layer, _Kept) else None


def _own_names(layer: nn.Module) -> list[str]:
    return [name for name in vars(layer) if name not in MODULE_STATE and name not in _OPTIONS]


def _kinds(original: type[nn.Module]) -> tuple[type[nn.Module], type[nn.Module]]:
    if issubclass(original, nn.Embedding):
        return Embedding, nn.Embedding
    return EmbeddingBag, nn.EmbeddingBag


@functools.cache
def _converted(original: Any) -> Any:
    bases = _Kept, original, _kinds(original)[0]
    return type(original.__name__, bases, {"original_class": original, "__module__": __name__})


def _blank(original: Any) -> Any:
    return object.__new__(_converted(original))
