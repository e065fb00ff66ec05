"""Level L2: set up MindSpore's own dump of the kernels in compiled graphs."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import mindspore as ms

from msprobe_core.dump.kernels import KERNEL_CONFIG, kernel_folder
from msprobe_core.dump.run_folder import archive_folder
from msprobe_core.errors import MsprobeError
from msprobe_core.record.config import Config

log = logging.getLogger("msprobe")

_VARIABLE = "MINDSPORE_DUMP_CONFIG"
_DEVICES_OF_A_HOST = 16  # at most, so far; a process may choose its device after its debugger is made
_API_RECORD = re.compile(r"\w+\.\w+\.\d+\.(forward|backward)")
_TASKS = ("tensor", "statistics", "overflow_check")


def configure(config: Config, rank: int) -> None:
    """MindSpore reads its settings once, when it compiles its first graph, so this has to come before that."""
    path = config.dump_path / KERNEL_CONFIG.format(rank=rank)
    if os.environ.get(_VARIABLE) == str(path) or rank not in config.ranks:
        return
    settings = dump_settings(config, ms.get_context("device_target"))
    if _VARIABLE in os.environ:
        raise MsprobeError(
            f"Level L2 sets {_VARIABLE}, which already names {os.environ[_VARIABLE]}. MindSpore takes one kernel dump"
            " in a process: unset the variable, or use one debugger at level L2."
        )
    try:
        config.dump_path.mkdir(parents=True, exist_ok=True)
        _set_aside(kernel_folder(config.dump_path, rank))
        path.write_text(json.dumps(settings, indent=2))
    except OSError as error:
        raise MsprobeError(f"Cannot write to {error.filename}: {error.strerror}. Choose another dump_path.") from None
    os.environ[_VARIABLE] = str(path)


def warn_if_empty(config: Config, rank: int) -> None:
    if rank in config.ranks and not any(kernel_folder(config.dump_path, rank).glob("*/*/*/*")):
        log.warning(
            "msprobe: MindSpore dumped no kernel to %s. Level L2 sees only compiled code (@jit or GRAPH_MODE) that is"
            " first called after the debugger is created, and only what `step` and `list` select. For eager code, use"
            " level mix.",
            config.dump_path,
        )


def dump_settings(config: Config, target: str) -> dict[str, Any]:
    """The content of MindSpore's configuration file, for a `target` such as CPU or Ascend."""
    options: Any = config.options
    _check(config, target)
    inputs, outputs = options.wants("input", "output"), options.wants("output", "input")
    common = {
        "op_debug_mode": 3 if config.task == "overflow_check" else 0,
        "dump_mode": 1 if options.list else 0,
        "path": str(config.dump_path),
        "net_name": "Net",
        "iteration": str(config.steps).replace(", ", "|") or "all",
        "saved_data": "statistic" if config.task == "statistics" else "tensor",
        "input_output": 0 if inputs and outputs else 1 if inputs else 2,
        "kernels": options.list,
        "support_device": sorted({*range(_DEVICES_OF_A_HOST), int(os.environ.get("DEVICE_ID") or 0), _device_id()}),
    }
    end_to_end: dict[str, Any] = {"enable": True, "trans_flag": True}
    if config.task == "statistics":
        categories = ["avg" if mode == "mean" else mode for mode in options.summary_mode if mode != "statistics"]
        common["statistic_category"] = categories or ["max", "min", "avg", "l2norm"]
        end_to_end.update(stat_calc_mode=options.device, device_stat_precision_mode=options.precision)
    elif config.task == "overflow_check":
        common["overflow_number"] = max(options.overflow_nums, 0)
    elif target != "CPU":
        common["file_format"] = options.file_format
    return {"common_dump_settings": common, "e2e_dump_settings": end_to_end}


def _device_id() -> int:
    return int(ms.get_context("device_id"))


def _check(config: Config, target: str) -> None:
    if config.task not in _TASKS:
        raise MsprobeError(f"Level L2 has no task {config.task!r}. The choices are {', '.join(_TASKS)}.")
    if target == "CPU" and config.task != "tensor":
        raise MsprobeError('On a CPU, MindSpore dumps only the tensors of kernels. For level L2, set "task": "tensor".')
    if config.options.scope:
        raise MsprobeError("Level L2 takes no `scope`. Choose kernels with `list`.")
    for word in filter(_API_RECORD.fullmatch, config.options.list):
        raise MsprobeError(
            f"At level L2 `list` names kernels, and {word!r} is an API record. Give a kind such as 'MatMul', a full"
            " name such as 'Default/fc-Dense/MatMul-op0', or 'name-regex(...)'."
        )


def _set_aside(earlier: Path) -> None:
    """MindSpore would add its files to those of an earlier run."""
    if earlier.exists():
        archive = archive_folder(earlier.parent, earlier.stat().st_mtime, earlier.name)
        archive.mkdir(parents=True, exist_ok=True)
        earlier.rename(archive / earlier.name)
        log.warning("msprobe: %s held an earlier run, which is now in %s.", earlier.parent, archive)
