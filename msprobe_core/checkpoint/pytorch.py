"""The tensors of `torch.save` and of `torch.distributed.checkpoint`, found without PyTorch."""

import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msprobe_core.checkpoint.weights import Weight
from msprobe_core.dump.tensors.pt import find_tensor, read_archive
from msprobe_core.io.pickles import Called, outline

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "module")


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

    def weights(self, node: Any) -> dict[str, Weight]:
        """The tensors in nested containers, by dotted name."""
        found = {}
        for name, tensor in _tensors(node, "", set()):
            try:
                key, dtype, offset, shape, strides = find_tensor(tensor)
            except ValueError as error:
                raise ValueError(f"{name} is not a plain tensor: {error}") from None
            start, size = self._storages[key]
            found[name] = Weight.stored(self._path, self._base + start + offset * dtype.itemsize, dtype, shape, strides)
            if any(offset * dtype.itemsize + piece.span > size for piece in found[name].pieces):
                raise ValueError(f"{name} reaches beyond its storage")
        return found


def read_state_dict(path: Path) -> dict[str, Weight]:
    """Of a training checkpoint, only the model."""
    saved = Saved(path)
    top = items_of(saved.content)
    return saved.weights(next((top[key] for key in _MODEL_KEYS if items_of(top.get(key))), saved.content))


def read_distributed(folder: Path) -> dict[str, Weight]:
    metadata = outline((folder / ".metadata").read_bytes()).state
    chunks: dict[str, list[tuple[Any, Any]]] = {}
    for index, place in metadata["storage_data"].items():
        chunks.setdefault(index.state["fqn"], []).append((index.state.get("offset"), place.state))
    weights = {}
    for name, described in items_of(metadata["state_dict_metadata"]).items():
        if described.function.endswith(" TensorStorageMetadata") and not is_training_state(name):
            pieces: list[Any] = []
            for corner, place in chunks[name]:
                file = folder / Path(place["relative_path"]).name
                saved = Saved(file, place["offset"], place["offset"] + place["length"])
                (part,) = saved.weights(saved.content).values()
                pieces += part.moved(corner.args[0] or (0,))
            weights[name] = whole = Weight(described.state["size"].args[0] or (1,), part.dtype, tuple(pieces))
            if sum(math.prod(piece.shape) for piece in pieces) != whole.size:
                raise ValueError(f"the shards of {name} do not cover it")
    return weights


def is_training_state(name: str) -> bool:
    first = name.partition(".")[0]
    return first in ("optim", "optimizer", "optimizer_state_dict", "rng_state") or "_extra_state" in name


def items_of(node: Any) -> Mapping[Any, Any]:
    """The items of a dict or of a subclass; none for anything else."""
    items = node.items if isinstance(node, Called) else node
    if isinstance(node, Called) and not items and node.function.endswith("OrderedDict") and node.args:
        return dict(node.args[0])  # as Python 2 pickled it
    return items if isinstance(items, dict) else {}


def _tensors(node: Any, name: str, visited: set[int]) -> Iterator[tuple[str, Called]]:
    if isinstance(node, Called) and node.function.startswith("torch") and " _rebuild" in node.function:
        yield name or "tensor", node
    elif id(node) not in visited:
        visited.add(id(node))
        for key, item in enumerate(node) if isinstance(node, list | tuple) else items_of(node).items():
            if not is_training_state(inner := f"{name}.{key}" if name else str(key)):
                yield from _tensors(item, inner, visited)


def _read_legacy(data: mmap.mmap) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Before PyTorch 1.6: five pickles, then each storage after its number of elements."""
    if data[:1] != b"\x80" or outline(data) != _LEGACY_MAGIC:
        raise ValueError("it is not safetensors, a file of torch.save, or a MindSpore .ckpt")
    _, _, content, keys = (outline(data) for _ in range(4))
    dtypes = dict(find_tensor(tensor)[:2] for _, tensor in _tensors(content, "_", set()))
    storages, position = {}, data.tell()
    for key in keys:
        size = int.from_bytes(data[position : position + 8], "little") * dtypes[key].itemsize
        storages[key] = position + 8, size
        position += 8 + size
    return content, storages
