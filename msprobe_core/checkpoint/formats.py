"""Open a checkpoint, whichever way it was saved."""

from pathlib import Path

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.files import read_file
from msprobe_core.checkpoint.folders import read_folder, read_indexed, unreadable
from msprobe_core.errors import MsprobeError


def open_checkpoint(path: Path) -> Checkpoint:
    """Of the weights, only the descriptions are read."""
    try:
        if path.is_dir():
            checkpoint = read_folder(path)
        else:
            checkpoint = read_indexed(path) if path.name.endswith(".index.json") else read_file(path)
    except (MsprobeError, OSError):
        raise
    except Exception as error:
        raise unreadable(path, error) from None
    _mark_placeholders(checkpoint)
    if not checkpoint.weights:
        causes = [f" {name} cannot be compared: {cause}." for name, cause in checkpoint.unread.items()]
        causes += [f" The format of {name} is not known." for name in checkpoint.opaque_files]
        raise MsprobeError(f"{path} holds no weights.{''.join(causes[:1])} See docs/checkpoints.md for the formats.")
    return checkpoint


def _mark_placeholders(checkpoint: Checkpoint) -> None:
    """ZeRO-3 and FSDP leave an empty vector where a weight is on other ranks. A buffer may really be empty."""
    empty = [name for name, weight in checkpoint.weights.items() if weight.shape == (0,)]
    if len(empty) == len(checkpoint.weights) or any(name.endswith(("weight", "bias")) for name in empty):
        for name in empty:
            del checkpoint.weights[name]
            checkpoint.unread[name] = "it is an empty placeholder, as when a sharded model is saved without gathering"
