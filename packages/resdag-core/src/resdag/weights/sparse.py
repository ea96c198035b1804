"""Sparse weights whose aliases share in-place edits, as those of a dense tensor do.

An in-place operation on a sparse COO tensor usually replaces that tensor's indices and values
instead of writing to them. Without `SparseWeight`, an edit through `.data`, `.detach()` or
`state_dict()` would therefore never reach the parameter.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

type _AliasGroup = WeakValueDictionary[int, SparseWeight]  # by `id`

_ALIAS_OPERATIONS = frozenset(["data", "detach"])
# These return a view of a dense tensor, but a copy of a sparse one.
_VIEW_OPERATIONS = frozenset(
    "T H mT mH t adjoint transpose swapaxes swapdims permute movedim moveaxis select unbind "
    "unsqueeze __getitem__".split()
)
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow".split()
)
_METADATA_OPERATIONS = frozenset(["requires_grad_", "detach_", "share_memory_"])


class SparseWeight(Tensor):
    """A sparse COO tensor that applies each in-place edit to all of its aliases."""

    _aliases: _AliasGroup | None  # includes this tensor; None if it is a read-only copy

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = _get_operation_name(function), kwargs or {}
        if not (targets := _find_edited_weights(name, args, kwargs)):
            result = _call_plain(function, *args, **kwargs)
        else:
            result = _call_plain(_apply_edit, partial(function, *args, **kwargs), targets)
        if name == "data" and len(args) == 2 and isinstance(args[0], cls):  # `.data = value`
            _join_group(args[0], getattr(args[1], "_aliases", None) or WeakValueDictionary())
        elif name in _ALIAS_OPERATIONS and args:
            _convert_results(result, args[0], args[0]._aliases)
        elif name in _VIEW_OPERATIONS and args:
            _convert_results(result, args[0], None)
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        clone = memo[id(self)] = self._convert_to_plain(copy=True)
        return share_sparse_edits(clone) if isinstance(clone, nn.Parameter) else clone

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle a plain tensor, which `torch.load` accepts with `weights_only=True`."""
        return self._convert_to_plain(copy=False).__reduce_ex__(protocol)

    def _convert_to_plain(self, copy: bool) -> Tensor:
        tensor = _call_plain(Tensor.detach, self)
        tensor = tensor.clone() if copy else tensor
        if isinstance(self, nn.Parameter):
            return nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


def share_sparse_edits[T](parameter: T) -> T:
    """Convert a sparse COO `nn.Parameter` to a `SparseWeight` in place. Return any argument."""
    if not isinstance(parameter, Tensor):
        return parameter
    is_read_only = isinstance(parameter, SparseWeight) and parameter._aliases is None
    if is_read_only or (type(parameter) is nn.Parameter and parameter.is_sparse):
        weight = _join_group(parameter, WeakValueDictionary())
        # Torch identifies a parameter of a tensor subclass by an attribute, which this copies.
        vars(weight).update(vars(nn.Parameter(weight, requires_grad=False)))
    return parameter


def _call_plain[R](function: Callable[..., R], /, *args: object, **kwargs: object) -> R:
    """Call `function` with `SparseWeight.__torch_function__` disabled."""
    return cast(R, nn.Parameter.__torch_function__(function, (), args, kwargs))


def _get_operation_name(function: Callable[..., object]) -> str:
    """Return the name of a function, an operator overload, or an accessor's property."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    return name.partition(".")[0]


def _find_edited_weights(
    name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[SparseWeight]:
    target = kwargs.get("out")
    has_in_place_suffix = name.endswith("_") and not name.endswith("__")
    if has_in_place_suffix or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    if target is None or name in _METADATA_OPERATIONS:
        return []
    targets = target if isinstance(target, list | tuple) else [target]
    return [tensor for tensor in targets if isinstance(tensor, SparseWeight)]


def _apply_edit(edit: Callable[[], object], targets: Sequence[SparseWeight]) -> object:
    """Run `edit`, and give each target's new entries to its aliases."""
    if any(target._aliases is None for target in targets):
        raise RuntimeError(
            "A row or transpose of a sparse weight is a copy, so an in-place edit would not change "
            "the weight. Edit the weight itself or its values(), or call clone() first."
        )
    originals = [target.data for target in targets]
    result = edit()
    for target, original in zip(targets, originals, strict=True):
        edited = target.data.coalesce()
        if _has_same_indices(original, edited):
            original.values().copy_(edited.values())  # keeps earlier `values()` views valid
            edited = original
        elif not original.is_inference():  # an inference tensor would make the weight unusable
            with torch.inference_mode(False):
                edited = edited.clone()
        for alias in list((target._aliases or {}).values()):
            alias.data = edited
    return result


def _has_same_indices(original: Tensor, edited: Tensor) -> bool:
    is_comparable = original.is_coalesced() and original.shape == edited.shape
    return is_comparable and not edited.is_meta and original.indices().equal(edited.indices())


def _convert_results(result: object, source: object, aliases: _AliasGroup | None) -> None:
    for tensor in result if isinstance(result, tuple) else [result]:
        if isinstance(tensor, Tensor) and tensor is not source and tensor.is_sparse:
            _join_group(tensor, aliases)


def _join_group(tensor: Tensor, aliases: _AliasGroup | None) -> SparseWeight:
    """Make `tensor` a `SparseWeight`, and move it from any previous group to `aliases`."""
    if previous_aliases := getattr(tensor, "_aliases", None):
        del previous_aliases[id(tensor)]
    tensor.__class__ = SparseWeight
    weight = cast(SparseWeight, tensor)
    weight._aliases = aliases
    if aliases is not None:
        aliases[id(weight)] = weight
    return weight
