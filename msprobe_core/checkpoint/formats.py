"""Open a checkpoint, whichever way it was saved."""

import json
from pathlib import Path

from safetensors import safe_open

from msprobe_core.checkpoint import megatron
from msprobe_core.checkpoint.mindspore import read_ckpt
from msprobe_core.checkpoint.pytorch import is_training_state, read_distributed, read_state_dict
from msprobe_core.checkpoint.weights import Weight
from msprobe_core.errors import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.io.text import read_text
from msprobe_core.numerics.dtypes import numpy_dtype

_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "*.ckpt", "*.pth", "*.pt")
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}


def open_checkpoint(path: Path) -> dict[str, Weight]:
    """Its weights by name. Only the descriptions are read."""
    try:
        weights = _open_folder(path) if path.is_dir() else _open_file(path)
    except (MsprobeError, OSError):
        raise
    except Exception as error:  # a damaged archive, pickle or header can fail in any way
        reason = error if isinstance(error, ValueError) else f"it is damaged: {error!r:.200}"
        raise MsprobeError(f"{path} cannot be read as a checkpoint: {reason}. See docs/checkpoints.md.") from None
    if not weights:
        raise MsprobeError(f"{path} holds no weights. See docs/checkpoints.md for the formats.")
    return weights


def _open_folder(folder: Path) -> dict[str, Weight]:
    if (tracker := folder / "latest_checkpointed_iteration.txt").is_file():
        iteration = read_text(tracker).strip().lower()
        if not (iteration.isdecimal() or iteration == "release"):
            raise MsprobeError(f"{tracker} must hold a number or `release`, not {iteration[:40]!r}.")
        folder /= f"iter_{int(iteration):07}" if iteration.isdecimal() else iteration
    if any(path.name.startswith("mp_rank_") and path.is_dir() for path in folder.iterdir()):
        return megatron.read_shards(folder)
    if (folder / ".metadata").is_file():
        weights = read_distributed(folder)
        return megatron.unstack(weights) if (folder / "metadata.json").is_file() else weights
    if indexes := sorted(folder.glob("*.index.json")):
        files = sorted({folder / Path(name).name for name in read_document(indexes[0])["weight_map"].values()})
    else:
        files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _PATTERNS)), [])
    weights = {}
    for file in files:
        found = open_checkpoint(file)
        if twice := weights.keys() & found.keys():
            raise MsprobeError(f"Several files in {folder} hold {min(twice)}. Give the path of one of them.")
        weights |= found
    return weights


def _open_file(path: Path) -> dict[str, Weight]:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{" and not any(start[4:8]):
        return _read_safetensors(path, int.from_bytes(start[:8], "little"))
    return read_ckpt(path) if start[:1] == b"\n" else read_state_dict(path)


def _read_safetensors(path: Path, length: int) -> dict[str, Weight]:
    # The library validates the file. It would copy each tensor whole, so the places are taken from the header.
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(8 + length)[8:])
    weights = {}
    for name, entry in header.items():
        if name != "__metadata__" and not is_training_state(name):
            code = entry["dtype"]
            dtype = numpy_dtype(_DTYPES.get(code) or _KINDS[code[0]] + code[1:].lower())
            weights[name] = Weight.stored(path, 8 + length + entry["data_offsets"][0], dtype, entry["shape"])
    return weights
