"""Objects as JSON and tensors. A value is a JSON scalar, or a list `[tag, *fields]`.

An object is its class's stored name and its fields (see `schema`), so no class needs its own codec.
"""

import math
import pickle
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from resdag.storage import names, schema
from resdag.storage.container import Json
from resdag.storage.devices import MapLocation, move_tensor

_SCALAR_TYPES = frozenset([NoneType, bool, int, float, str])
_SEQUENCE_TYPES: dict[str, Callable[[Iterable[Any]], object]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "Size": torch.Size,
}
_SLICE_TYPES = {"slice": slice, "range": range}
_DEFAULT_MODULE_ATTRIBUTES = vars(nn.Module())


class Encoder:
    """Encodes values as JSON, and collects `tensors`. With `is_data_only`, objects raise `TypeError`."""

    def __init__(self, safe_names: names.SafeNames) -> None:
        self._safe_names = safe_names
        self.tensors: dict[str, Tensor] = {}
        self.is_data_only = False
        self._objects_by_id: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any, location: str) -> Json:
        cls = type(value)
        if cls in _SCALAR_TYPES:
            scalar: Json = value
            return scalar
        if cls in _SEQUENCE_TYPES.values():
            return [cls.__name__, *(self.encode(entry, location) for entry in value)]
        if cls in _SLICE_TYPES.values():
            parts = (value.start, value.stop, value.step)
            return [cls.__name__, *(self.encode(part, location) for part in parts)]
        if cls in (dict, OrderedDict):
            pairs = value.items()
            return [
                "dict",
                *([self.encode(k, location), self.encode(v, f"{location}.{k}")] for k, v in pairs),
            ]
        if value is ...:
            return ["ellipsis"]
        if cls is complex:
            return ["complex", value.real, value.imag]
        if cls is bytes:
            return ["bytes", self._store_bytes(value)]
        if cls in (torch.dtype, torch.device):
            return [cls.__name__, str(value).removeprefix("torch.")]
        if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            tag, array = "array" if cls is np.ndarray else "scalar", np.asarray(value)
            return [tag, array.dtype.str, list(array.shape), self._store_bytes(array.tobytes())]
        if self.is_data_only and isinstance(value, str):
            return str.__str__(value)
        if self.is_data_only and not isinstance(value, Tensor):
            raise TypeError(
                f"{location} must contain only plain values, NumPy scalars and arrays, or tensors, got "
                f"{cls.__name__}" + " (save_full can store it)" * location.startswith("model")
            )
        if id(value) in self._objects_by_id:
            return ["same", self._objects_by_id[id(value)][0]]
        self._objects_by_id[id(value)] = (object_index := len(self._objects_by_id)), value
        return [
            "first",
            object_index,
            *self._encode_object(value, location.replace("._modules", "")),
        ]

    def _encode_object(self, value: Any, location: str) -> list[Json]:
        cls = type(value)
        if cls in (Tensor, nn.Parameter) or (isinstance(value, Tensor) and value.is_sparse):
            if value.layout == torch.strided:
                stored: Json = self._store_masked(value) or self._store_tensor(value)
            else:
                sparse_tensor = value.detach().to_sparse_coo().coalesce()
                stored = [
                    self._store_tensor(sparse_tensor.indices()),
                    self._store_tensor(sparse_tensor.values()),
                    list(sparse_tensor.shape),
                ]
            requires_grad = value.requires_grad if isinstance(value, nn.Parameter) else None
            return ["tensor", stored, str(value.device), requires_grad]
        if (
            callable(value)
            and not isinstance(value, type)
            and (name := self._safe_names.find_name(value))
        ):
            return ["function", name]
        if (name := self._safe_names.find_name(cls)) or isinstance(value, nn.Module):
            if name := name or names.find_import_name(cls):
                return ["object", name, self.encode(_get_object_state(value), location)]
        elif name := names.find_import_name(value):
            return ["function", name]
        try:
            return ["pickle", cls.__name__, self._store_bytes(pickle.dumps(value))]
        except Exception as error:
            raise ValueError(
                f"Cannot save {location}: {getattr(value, '__qualname__', cls.__qualname__)} is "
                "not importable or picklable. Define functions and classes at the top level of a "
                "module, and use no lambdas."
            ) from error

    def _store_tensor(self, tensor: Tensor) -> str:
        if tensor.dtype == torch.complex128:
            raise TypeError("A file cannot store a complex128 tensor; pass it as a NumPy array")
        return self._register_tensor(
            tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        )

    def _store_masked(self, tensor: Tensor) -> dict[str, Json] | None:
        """Store a tensor with many zeros as a bit mask and the entries that are not +0."""
        if tensor.numel() < 1024 or tensor.dtype not in (torch.float32, torch.float64):
            return None
        # A NumPy view of the tensor itself would count as a write to the weight.
        entries = tensor.detach().cpu().resolve_neg().flatten()
        bits = entries.view(torch.int32 if entries.itemsize == 4 else torch.int64)
        is_nonzero = bits.bool().numpy()
        if np.count_nonzero(is_nonzero) > 0.7 * is_nonzero.size:
            return None
        mask = self._register_tensor(torch.from_numpy(np.packbits(is_nonzero)))
        indices = torch.from_numpy(np.flatnonzero(is_nonzero))
        values = self._register_tensor(entries.index_select(0, indices))
        return {"shape": list(tensor.shape), "mask": mask, "values": values}

    def _register_tensor(self, tensor: Tensor) -> str:
        self.tensors[key := str(len(self.tensors))] = tensor
        return key

    def _store_bytes(self, content: bytes) -> str:
        return self._store_tensor(torch.tensor(np.frombuffer(content, np.uint8)))


def _get_object_state(value: object) -> object:
    state = list(value) if isinstance(value, tuple) else value.__getstate__()
    if isinstance(value, nn.Module) and isinstance(state, dict):
        # Torch's empty hook tables differ between its releases, and are recreated on loading.
        state = {
            k: v
            for k, v in state.items()
            if k not in _DEFAULT_MODULE_ATTRIBUTES or v != _DEFAULT_MODULE_ATTRIBUTES[k]
        }
    return schema.convert_to_fields(type(value), state) if isinstance(state, dict) else state


class Decoder:
    """Inverts `Encoder`. Unless `trusted`, anything that could run code raises `UntrustedError`.

    The document must have passed `limits.check_document`. `check_state` receives the class and the
    stored fields of each object before they are assigned. With `is_data_only`, objects raise.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        safe_names: names.SafeNames,
        map_location: MapLocation,
        trusted: bool,
        check_state: Callable[[type, object], None],
    ) -> None:
        self._safe_names = safe_names
        self._tensors, self._map_location, self._trusted = tensors, map_location, trusted
        self._check_state, self.is_data_only = check_state, False
        self._used_keys: set[str] = set()
        self._objects_by_index: dict[int, object] = {}

    def decode(self, value: Any) -> Any:
        if type(value) in _SCALAR_TYPES:
            return value
        match value:
            case [str(tag), *entries] if tag in _SEQUENCE_TYPES:
                return _SEQUENCE_TYPES[tag](list(map(self.decode, entries)))
            case ["range", int(start), int(stop), int(step)]:
                return range(start, stop, step)
            case ["slice", *parts]:
                return slice(*map(self.decode, parts))
            case ["dict", *pairs] if all(type(pair) is list for pair in pairs):
                return {self.decode(key): self.decode(entry) for key, entry in pairs}
            case ["ellipsis"]:
                return ...
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["bytes", key]:
                return self._decode_bytes(key)
            case ["dtype", name] if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            case ["device", name]:
                return torch.device(name)
            case ["array" | "scalar" as tag, dtype, shape, key]:
                array = np.frombuffer(self._decode_bytes(key), dtype).reshape(shape).copy()
                return array if tag == "array" else array[()]
            case ["same", object_index]:
                return self._objects_by_index[object_index]
            case ["first", object_index, *fields]:
                self._objects_by_index[object_index] = self._decode_object(object_index, fields)
                return self._objects_by_index[object_index]
        raise ValueError(f"the document has an invalid entry: {reprlib.repr(value)}")

    def _decode_object(self, object_index: int, fields: list[Any]) -> object:
        match fields:
            case ["tensor", stored, device, requires_grad]:
                tensor = move_tensor(self._decode_tensor(stored), device, self._map_location)
                return (
                    tensor if requires_grad is None else nn.Parameter(tensor, bool(requires_grad))
                )
            case _ if self.is_data_only:
                pass
            case ["function", name]:
                function = names.resolve_name(name, self._safe_names, self._trusted)
                if isinstance(function, type) and not self._trusted:  # it could be called
                    raise names.UntrustedError(f"the class {name!r} as a value")
                return function
            case ["object", name, state]:
                return self._decode_instance(
                    object_index, names.resolve_name(name, self._safe_names, self._trusted), state
                )
            case ["pickle", description, key]:
                if not self._trusted:
                    raise names.UntrustedError(f"a pickled {description}")
                return pickle.loads(self._decode_bytes(key))
        raise ValueError(f"the document has an invalid object: {reprlib.repr(fields)}")

    def _decode_instance(self, object_index: int, cls: Any, encoded: Json) -> object:
        if issubclass(cls, tuple):
            return cls(*self.decode(encoded))
        instance = self._objects_by_index[object_index] = object.__new__(cls)
        if isinstance(instance, nn.Module):
            nn.Module.__init__(instance)
        self._check_state(cls, state := self.decode(encoded))
        if isinstance(state, dict):
            state = schema.convert_to_attributes(cls, state)
            for name in state.keys() & vars(instance).keys():
                if type(vars(instance)[name]) is OrderedDict:  # hook handles need weak references
                    state[name] = OrderedDict(state[name])
        if hasattr(cls, "__setstate__"):
            instance.__setstate__(state)
        else:
            vars(instance).update(state or {})
        return instance

    def _decode_tensor(self, stored: Any) -> Tensor:
        if isinstance(stored, str):
            return self._take_tensor(stored).clone()
        if isinstance(stored, dict):
            mask, values = (self._take_tensor(stored[part]) for part in ("mask", "values"))
            entry_count = math.prod(map(int, stored["shape"]))
            is_nonzero = np.unpackbits(mask.numpy()).view(bool)[:entry_count]
            is_nonzero = is_nonzero.reshape(stored["shape"])  # fails if the shape exceeds the mask
            # Unlike `tensor.numpy()`, a DLPack view leaves no mark on the storage once released.
            entries = np.from_dlpack(tensor := values.new_zeros(is_nonzero.shape))
            entries[is_nonzero] = values.numpy()
            return tensor
        indices, values = (self._take_tensor(key).clone() for key in stored[:2])
        return torch.sparse_coo_tensor(indices, values, stored[2], check_invariants=True).coalesce()

    def _decode_bytes(self, key: str) -> bytes:
        return self._take_tensor(key).numpy().tobytes()

    def _take_tensor(self, key: str) -> Tensor:
        """Return a stored tensor. Each use makes a copy, so shared tensors use `same` instead."""
        if key in self._used_keys:
            raise ValueError(f"it refers to stored tensor {key!r} again; the limit is 1 reference")
        self._used_keys.add(key)
        return self._tensors[key]
