"""Open one file of weights, whichever way it was saved."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from msprobe_core.checkpoint import deepspeed
from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.float4 import unpacked
from msprobe_core.checkpoint.mindspore import read_ckpt
from msprobe_core.checkpoint.pytorch import Saved, is_torch_file, read_state_dict
from msprobe_core.checkpoint.training_state import leave_out_training_state
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.numerics.dtypes import numpy_dtype

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}


def is_readable(path: Path) -> bool:
    """MindSpore's format has no mark of its own: a tokenizer's protobuf and much text begin with the same byte."""
    reader = _reader(path)
    return reader is not None and (reader is not read_ckpt or path.suffix.lower() == ".ckpt")


def read_file(path: Path) -> Checkpoint:
    reader = _reader(path) or _read_torch
    found = reader(path)
    if reader is not _read_torch:  # that reader leaves out the training state itself
        leave_out_training_state(found)
    return found


def _reader(path: Path) -> Callable[[Path], Checkpoint] | None:
    with path.open("rb") as file:
        start = file.read(512)
    if start[8:9] == b"{" and not any(start[4:8]):
        return _read_safetensors
    if is_torch_file(start):
        return _read_torch
    if start.startswith(b"\x93NUMPY") or (start.startswith(b"PK") and path.suffix.lower() == ".npz"):
        return _read_numpy
    return read_ckpt if start.startswith(b"\n") else None


def _read_torch(path: Path) -> Checkpoint:
    if zero3 := deepspeed.ZERO3_FILE.fullmatch(path.name):
        return deepspeed.read_zero3(path.parent, zero3[2])
    saved = Saved(path)
    if deepspeed.is_model_states(saved.content):
        return deepspeed.read_model_states(saved)
    return read_state_dict(saved, saved.content)


def _read_safetensors(path: Path) -> Checkpoint:
    """The library would copy each tensor whole. It has checked that they lie back to back up to the file's end."""
    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        forms = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    sizes = {name: math.prod(shape) * _bits(code) // 8 for name, (code, shape) in forms.items()}
    found, position = Checkpoint(), path.stat().st_size - sum(sizes.values())
    for name, (code, shape) in forms.items():
        if code == "F4" and shape[-1] % 2 == 0:
            packed = StoredWeight.stored(path, position, np.dtype(np.uint8), (*shape[:-1], shape[-1] // 2))
            found.weights[name] = unpacked(packed)
        elif _bits(code) < 8:
            found.unread[name] = f"its rows of {code} do not fill whole bytes"
        else:
            found.weights[name] = StoredWeight.stored(path, position, numpy_dtype(_dtype_name(code)), shape)
        position += sizes[name]
    return found


def safetensors_code(dtype: np.dtype[Any]) -> str | None:
    integers = (f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64))
    codes = *_DTYPES, "F8_E5M2", "F16", "F32", "F64", "C64", *integers
    return next((code for code in codes if _dtype_name(code) == dtype.name), None)


def _dtype_name(code: str) -> str:
    return _DTYPES.get(code) or _KINDS[code[0]] + code[1:].lower()


def _bits(code: str) -> int:
    return int(number[0]) if (number := re.search(r"\d+", code)) else 8


def _read_numpy(path: Path) -> Checkpoint:
    loaded = np.load(path, "r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        arrays = {"tensor": loaded}
    else:
        with loaded:
            arrays = dict(loaded)
    found = Checkpoint()
    for name, array in arrays.items():
        if array.dtype.kind in "biufc":
            found.weights[name] = StoredWeight.of(array)
        else:
            found.values[name] = array.tolist()
    return found
