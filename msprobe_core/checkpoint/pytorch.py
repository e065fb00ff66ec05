"""The entries of `torch.save` and of `torch.distributed.checkpoint`, found without PyTorch."""

import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from msprobe_core.checkpoint.contents import Checkpoint, put
from msprobe_core.checkpoint.float4 import unpacked
from msprobe_core.checkpoint.training_state import MODEL_KEYS, OPTIMIZER, is_optimizer_state, leave_out_training_state
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.dump.tensors.pt import find_tensor, read_archive, storage_dtype
from msprobe_core.io.pickles import Called, outline

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MODULE_ATTRIBUTES = ("_modules", "_parameters", "_buffers")


class Saved:
    """One `torch.save`, which may be the bytes from `start` to `stop` of a larger file."""

    def __init__(self, path: Path, start: int = 0, stop: int = 0) -> None:
        self._path, self._base = path, start - start % mmap.ALLOCATIONGRANULARITY
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), stop and stop - self._base, access=mmap.ACCESS_READ, offset=self._base) as data,
        ):
            is_zip = data[start - self._base : start - self._base + 2] == b"PK"
            self.content, self._storages = read_archive(data) if is_zip else _read_legacy(data)

    def entries(self, node: Any, name: str = "") -> Checkpoint:
        """All that is in nested containers and objects, by dotted name."""
        found = Checkpoint()
        for inner, leaf in _leaves(node, name, ()):
            try:
                if _is_optimizer(leaf):
                    found.left_out[inner or "state"] = OPTIMIZER
                elif _is_tensor(leaf):
                    put(found.weights, inner or "tensor", self.weight(leaf))
                elif _is_array(leaf):
                    put(found.weights, inner or "tensor", StoredWeight.of(_array(leaf)))
                elif _is_storage(leaf):
                    found.unread[inner] = "it is a storage without a shape"
                else:
                    put(found.values, inner, leaf)
            except TypeError as error:
                found.unread[inner] = f"it is not a plain tensor ({error})"
        if isinstance(node, Called) and node.function.startswith("__torch__"):
            found.unread["constants"] = "TorchScript keeps them in its code"
        return found

    def weight(self, tensor: Called) -> StoredWeight:
        key, dtype, offset, shape, strides, is_float4 = find_tensor(tensor)
        start, size = self._storages[key]
        weight = StoredWeight.stored(self._path, self._base + start + offset * dtype.itemsize, dtype, shape, strides)
        if any(offset * dtype.itemsize + piece.span > size for piece in weight.pieces):
            raise ValueError("a tensor reaches beyond its storage")
        return unpacked(weight) if is_float4 else weight


def is_torch_file(start: bytes) -> bool:
    """By the first 512 bytes: an archive whose first member is the pickle or a storage, or the older format."""
    is_archive = start.startswith(b"PK\3\4") and (b"/data.pkl" in start or b"/data/" in start)
    return is_archive or _LEGACY_MAGIC.to_bytes(10, "little") in start[:32]


def read_state_dict(saved: Saved, content: Any) -> Checkpoint:
    """Of a training checkpoint, the model's entries lose the key that they are under, and the others keep theirs."""
    found = saved.entries(content)
    top = items_of(content)
    model_key = next((key for key in MODEL_KEYS if isinstance(top.get(key), Called) or items_of(top.get(key))), None)
    found.is_from_training = model_key is not None
    leave_out_training_state(found)
    unwrapped = Checkpoint()
    unwrapped.add(found, lambda name: name.removeprefix(f"{model_key}.") if model_key else name)
    return unwrapped


def read_distributed(folder: Path) -> tuple[Checkpoint, set[Path]]:
    """Also gives the files that it is made of."""
    metadata = outline((folder / ".metadata").read_bytes()).state
    chunks: dict[str, list[tuple[Any, Path, int, int]]] = {}
    for index, place in metadata["storage_data"].items():
        file, start = folder / Path(place.state["relative_path"]).name, place.state["offset"]
        chunk = (index.state.get("offset"), file, start, start + place.state["length"])
        chunks.setdefault(index.state["fqn"], []).append(chunk)
    found = Checkpoint()
    for name, described in items_of(metadata["state_dict_metadata"]).items():
        if is_optimizer_state(name):
            found.left_out[name] = OPTIMIZER
        elif described.function.endswith(" TensorStorageMetadata"):
            found.weights[name] = _assemble(name, described.state["size"].args[0] or (1,), chunks[name])
        else:
            saved = Saved(*chunks[name][0][1:])
            found.add(saved.entries(saved.content, name))
    leave_out_training_state(found)
    return found, {folder / ".metadata", *(chunk[1] for of_entry in chunks.values() for chunk in of_entry)}


def _assemble(name: str, shape: tuple[int, ...], chunks: list[tuple[Any, Path, int, int]]) -> StoredWeight:
    pieces: list[Any] = []
    for corner, file, start, stop in chunks:
        saved = Saved(file, start, stop)
        part = saved.weight(saved.content)
        pieces += part.moved(corner.args[0] or (0,))
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        raise ValueError(f"the shards of {name} do not cover it")
    return StoredWeight(shape, part.dtype, tuple(pieces))


def items_of(node: Any) -> Mapping[Any, Any]:
    """The items of a dict or of a subclass; none for anything else."""
    items = node.items if isinstance(node, Called) else node
    if isinstance(node, Called) and not items and node.function.endswith("OrderedDict") and node.args:
        return dict(node.args[0])  # as Python 2 pickled it
    return items if isinstance(items, dict) else {}


def _leaves(node: Any, name: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Called) and node.function.endswith("multiarray scalar"):
        yield name, np.frombuffer(_bytes(node.args[1]), _array_dtype(node.args[0]))[0].item()
    elif _is_plain(node) or _is_tensor(node) or _is_array(node) or _is_storage(node) or _is_optimizer(node):
        yield name, node
    elif id(node) not in ancestors:  # an object may refer to the one that holds it
        for key, child in _children(node):
            yield from _leaves(child, ".".join(filter(None, (name, key))), (*ancestors, id(node)))


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    """A pickled module's parameters get the names that its state dict gives them."""
    if isinstance(node, list | tuple):
        yield from ((str(index), item) for index, item in enumerate(node))
    for index, (key, item) in enumerate(items_of(node).items()):
        yield "" if key in _MODULE_ATTRIBUTES else str(key if _is_plain(key) else index), item
    if isinstance(node, Called) and not node.function.endswith("OrderedDict"):
        yield "__class__", node.function.rpartition(" ")[2]
        if node.function.endswith((" set", " frozenset")):
            yield "", sorted(node.args[0], key=repr)
        elif node.args:
            yield "", node.args
        if node.state is not None:
            yield "", node.state


def _is_plain(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return not any(isinstance(item, list | tuple | dict | Called) for item in node) and not _is_storage(node)
    return not isinstance(node, dict | Called)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Called) and node.function.startswith("torch") and " _rebuild" in node.function


def _is_storage(node: Any) -> bool:
    return isinstance(node, tuple) and len(node) >= 5 and node[0] == "storage"


def _is_optimizer(node: Any) -> bool:
    items = items_of(node)
    return "state" in items and "param_groups" in items and len(items) == 2


def _is_array(node: Any) -> bool:
    """An array of numbers. Those of objects and of text are walked as any other object is."""
    if not isinstance(node, Called) or not node.function.startswith("numpy"):
        return False
    if node.function.endswith(" _frombuffer"):
        return _array_dtype(node.args[1]).kind in "biufc"
    return node.function.endswith(" _reconstruct") and _array_dtype(node.state[2]).kind in "biufc"


def _array(node: Called) -> Any:
    if node.function.endswith(" _frombuffer"):
        data, dtype, shape, order = node.args[:4]
    else:
        _, shape, dtype, is_fortran, data = node.state
        order = "F" if is_fortran else "C"
    return np.frombuffer(_bytes(data), _array_dtype(dtype)).reshape(shape, order=order)


def _array_dtype(node: Called) -> np.dtype[Any]:
    return np.dtype(node.args[0]).newbyteorder(node.state[1])


def _bytes(node: Any) -> bytes:
    """Protocol 2, which `torch.save` uses, writes bytes as a call that encodes text."""
    if isinstance(node, Called):
        return node.args[0].encode("latin1") if node.args else b""
    return bytes(node)


def _read_legacy(data: mmap.mmap) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Before PyTorch 1.6: five pickles, then each storage after its number of elements."""
    if data[:1] != b"\x80" or outline(data) != _LEGACY_MAGIC:
        raise ValueError("it is not safetensors, a file of torch.save or NumPy, or a MindSpore .ckpt")
    outline(data)  # the version of the format
    outline(data)  # the machine that wrote it
    references: list[Any] = []
    content, keys = outline(data, references), outline(data)
    dtypes = {reference[2]: storage_dtype(reference[1]) for reference in references if reference[0] == "storage"}
    storages, position = {}, data.tell()
    for key in keys:
        size = int.from_bytes(data[position : position + 8], "little") * dtypes[key].itemsize
        storages[key] = position + 8, size
        position += 8 + size
    return content, storages
