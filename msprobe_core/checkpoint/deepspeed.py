"""DeepSpeed's `*_model_states.pt`. Under ZeRO-3 they hold empty placeholders, and each rank has a slice of a weight."""

import math
import re
from pathlib import Path
from typing import Any

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.pytorch import Saved, items_of, read_state_dict
from msprobe_core.checkpoint.training_state import PROGRESS
from msprobe_core.checkpoint.weights import StoredWeight, concatenate

ZERO3_FILE = re.compile(r"zero_pp_rank_(\d+)_(mp_rank_\d+)_model_states\.pt")
_BOOKKEEPING = re.compile(
    r"buffer_names|(frozen_)?param_(shapes|fragments)|shared_params|ds_config|ds_version|[dm]p_world_size|random_ltd"
    r"|checkpoint_parallel_dimensions|universal_checkpoint_info|sparse_tensor_module_names"
)


def is_model_states(content: Any) -> bool:
    return "ds_version" in items_of(content) and "module" in items_of(content)


def read_model_states(saved: Saved) -> Checkpoint:
    content = items_of(saved.content)
    bookkeeping = [key for key in content if _BOOKKEEPING.fullmatch(str(key))]
    found = read_state_dict(saved, {key: item for key, item in content.items() if key not in bookkeeping})
    found.left_out |= dict.fromkeys(bookkeeping, PROGRESS)
    found.is_from_training = True
    return found


def read_zero3(folder: Path, model_rank: str) -> Checkpoint:
    """The weights in float32, as `zero_to_fp32.py` joins them. `model_rank` is such as `mp_rank_00`."""
    first = _open_rank(folder, 0, f"{model_rank}_model_states.pt")
    content, found = items_of(first.content), read_model_states(first)
    ranks = range(content["dp_world_size"])
    flats = [_flat_weights(_open_rank(folder, rank, f"{model_rank}_optim_states.pt")) for rank in ranks]
    groups = content["param_shapes"] if isinstance(content["param_shapes"], list) else [content["param_shapes"]]
    offset = 0
    for name, size in (item for group in groups for item in items_of(group).items()):
        length = math.ceil(math.prod(size.args[0]) / len(ranks))
        found.weights[name] = _join([flat.narrow(0, offset, length) for flat in flats], size)
        offset += length
    if any(flat.size != offset for flat in flats):
        raise ValueError("its optim_states files do not fit the shapes of its weights")
    models = [first, *(_open_rank(folder, rank, f"{model_rank}_model_states.pt") for rank in ranks[1:])]
    for name, size in items_of(content.get("frozen_param_shapes")).items():
        slices = [model.weight(items_of(items_of(model.content)["frozen_param_fragments"])[name]) for model in models]
        found.weights[name] = _join(slices, size)
    for name, original in items_of(content.get("shared_params")).items():
        if original in found.weights:
            found.weights[name] = found.weights[original]
    for rank in ranks[1:]:
        for name in content["buffer_names"]:
            found.left_out[f"{name} of rank {rank}"] = "another rank's copy of a buffer"
    return found


def _open_rank(folder: Path, rank: int, ending: str) -> Saved:
    name = f"zero_pp_rank_{rank}_{ending}"
    for path in (folder / name, folder / f"bf16_{name}"):
        if path.is_file():
            return Saved(path)
    raise ValueError(f"ZeRO-3 spreads each weight over the files of all ranks, and {name} is missing")


def _flat_weights(saved: Saved) -> StoredWeight:
    groups = items_of(items_of(saved.content)["optimizer_state_dict"])["fp32_flat_groups"]
    return concatenate([saved.weight(group) for group in groups], 0)


def _join(slices: list[StoredWeight], size: Any) -> StoredWeight:
    """`size` is a pickled `torch.Size`. The last slices are padded."""
    shape = tuple(size.args[0]) or (1,)
    return concatenate(slices, 0).narrow(0, 0, math.prod(shape)).unflattened(shape)
