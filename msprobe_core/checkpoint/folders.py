"""Open a folder, and account for every file in it and below it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from msprobe_core.checkpoint import deepspeed, megatron
from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.files import is_readable, read_file
from msprobe_core.checkpoint.pytorch import read_distributed
from msprobe_core.checkpoint.training_state import is_training_file
from msprobe_core.errors import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.io.text import read_text

_SHARD_NUMBER = re.compile(r"-(\d+)-of-(\d+)")
_STEP_FOLDER = re.compile(r"iter_\d+|release|global_step\d+")
_SETTINGS = ("config.json", "adapter_config.json", "params.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".ckpt", ".pth", ".pt")
_NO_WEIGHTS = re.compile(
    r".*\.(png|jpe?g|gif|webp|pdf|mp4|wav|flac|pyc)|events\.out\.tfevents.*|.*(token|piece|spm).*\.model|.*\.spm"
    r"|.*-graph\.meta|Thumbs\.db",
    re.IGNORECASE,
)


def read_folder(folder: Path, ancestors: tuple[Path, ...] = ()) -> Checkpoint:
    """The entries of a subfolder are named after it, as in `2_Dense/linear.weight`."""
    found, taken = _read_sharded(folder)
    _add_rest(found, folder, taken, ancestors)
    return found


def read_indexed(index: Path) -> Checkpoint:
    """Only the files that an index such as `model.safetensors.index.json` names."""
    return _read_shards(_indexed_files(index))


def _read_sharded(folder: Path) -> tuple[Checkpoint, set[Path]]:
    """The formats that are a whole folder, and the files that they take."""
    if megatron.has_shards(folder):
        found, taken = megatron.read_shards(folder)
    elif (folder / ".metadata").is_file():
        found, taken = read_distributed(folder)
        if (folder / "metadata.json").is_file():
            found = megatron.unstack(found)
    else:
        return Checkpoint(), set()
    found.parts = [list(found.weights)]
    return found, taken


def _add_rest(found: Checkpoint, folder: Path, taken: set[Path], ancestors: tuple[Path, ...]) -> None:
    paths = [path for path in sorted(folder.iterdir()) if path not in taken]
    for path in paths:
        if path.name.startswith("."):
            found.left_out[path.name] = "hidden"
    paths = [path for path in paths if not path.name.startswith(".")]
    _add_files(found, [path for path in paths if not path.is_dir()])
    latest, ancestors = _latest_step(folder), (*ancestors, folder.resolve())
    for path in filter(Path.is_dir, paths):
        if path.resolve() in ancestors:
            found.left_out[f"{path.name}/"] = "a link to a folder that holds it"
        elif latest and path != latest and _STEP_FOLDER.fullmatch(path.name):
            found.left_out[f"{path.name}/"] = "not the latest step"
        elif any(file.parent == path for file in taken):
            rest = Checkpoint()
            _add_rest(rest, path, taken, ancestors)
            found.add_under(f"{path.name}/", rest)
        elif path == latest:
            found.add_under("latest/" if found.weights else "", read_folder(path, ancestors))
        else:
            found.add_under(f"{path.name}/", read_folder(path, ancestors))


def _latest_step(folder: Path) -> Path | None:
    """The subfolder that Megatron's or DeepSpeed's tracker file names."""
    if (tracker := folder / "latest_checkpointed_iteration.txt").is_file():
        name = read_text(tracker).strip().lower()
        if not (name.isdecimal() or name == "release"):
            raise MsprobeError(f"{tracker} must hold a number or `release`, not {name[:40]!r}.")
        name = f"iter_{int(name):07}" if name.isdecimal() else name
    elif (tracker := folder / "latest").is_file():
        name = read_text(tracker).strip()
    else:
        return None
    # An export often keeps the tracker of a step whose folder was deleted.
    return next((path for path in folder.iterdir() if path.name == name), None)


def _add_files(found: Checkpoint, files: list[Path]) -> None:
    """The model's files come first. A later set of shards that repeats a name is put under its file name."""
    sets: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if not file.is_file():
            found.unread[file.name] = "it is a broken link, or not a regular file"
        elif is_training_file(file.name):
            found.left_out[file.name] = "a file of training state"
        elif file.name in _SETTINGS:
            _add_settings(found, file)
        elif is_readable(file):
            sets[_set_name(file)].append(file)
        elif _holds_no_weights(file):
            found.plain_files[file.name] = file
        else:
            found.opaque_files[file.name] = file
    for index in (file for file in files if file.name.endswith(".index.json")):
        _check_index(found, index)
    for name in sorted(sets, key=_model_first):
        shards = _read_shards(sets[name])
        is_apart = found.weights.keys() & shards.weights.keys() or name.endswith(".npy")
        found.add_under(f"{name}/" if is_apart else "", shards)
        if zero3 := deepspeed.ZERO3_FILE.fullmatch(sets[name][0].name):
            for file in files:
                if file.name.endswith(f"{zero3[2]}_optim_states.pt"):
                    found.left_out[file.name] = "the weights in it were compared, and the rest is optimizer state"


def _set_name(file: Path) -> str:
    zero3 = deepspeed.ZERO3_FILE.fullmatch(file.name)
    return f"{zero3[2]}_model_states.pt" if zero3 else _SHARD_NUMBER.sub("", file.name)


def _model_first(name: str) -> tuple[bool, bool, int, str]:
    is_model = name.partition(".")[0] in ("model", "pytorch_model", "diffusion_pytorch_model")
    return not is_model, not name.endswith(".safetensors"), len(name), name


def _read_shards(files: list[Path]) -> Checkpoint:
    if deepspeed.ZERO3_FILE.fullmatch(files[0].name):
        files = files[:1]  # any of them stands for all ranks
    found = Checkpoint()
    for file in files:
        try:
            found.add(read_file(file))
        except (MsprobeError, OSError):
            raise
        except Exception as error:
            raise unreadable(file, error) from None
    numbered = _SHARD_NUMBER.search(files[0].name)
    if numbered and len(files) < int(numbered[2]):
        found.unread[_set_name(files[0])] = f"only {len(files)} of its {int(numbered[2])} shards can be read"
    found.parts = [list(found.weights)]
    return found


def unreadable(path: Path, error: Exception) -> MsprobeError:
    """A damaged archive, pickle or header can fail in any way."""
    reason = error if isinstance(error, ValueError) else f"it is damaged: {error!r:.200}"
    return MsprobeError(f"{path} cannot be read as a checkpoint: {reason}. See docs/checkpoints.md.")


def _indexed_files(index: Path) -> list[Path]:
    return sorted({index.parent / Path(name).name for name in read_document(index).get("weight_map", {}).values()})


def _check_index(found: Checkpoint, index: Path) -> None:
    """A download of one format often has the indexes of the others, without any of their files."""
    files = _indexed_files(index)
    if any(file.exists() for file in files):
        found.unread |= {file.name: f"{index.name} names it, and it is absent" for file in files if not file.exists()}


def _holds_no_weights(file: Path) -> bool:
    if _NO_WEIGHTS.fullmatch(file.name):
        return True
    with file.open("rb") as opened:
        start = opened.read(4096)
    is_text = b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    is_lfs_pointer = start.startswith(b"version https://git-lfs")
    return is_text and not is_lfs_pointer and not start.startswith(b"\x80") and file.suffix not in _WEIGHT_SUFFIXES


def _add_settings(found: Checkpoint, file: Path) -> None:
    try:
        found.values |= _flattened(read_document(file), f"{file.name}/")
    except MsprobeError:  # the weights can still be compared, and so can its bytes
        found.opaque_files[file.name] = file


def _flattened(document: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(document, dict):
        return {prefix[:-1]: document}
    return {
        name: value for key, item in document.items() for name, value in _flattened(item, f"{prefix}{key}.").items()
    }
