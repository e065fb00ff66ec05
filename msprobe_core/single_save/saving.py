"""`SingleSave`: tensors under `data/{tag}/step{n}/rank{r}/[micro_step{m}/]`, each with its statistics."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from msprobe_core.dump.names import file_name
from msprobe_core.dump.run_folder import RunFiles, RunFolder
from msprobe_core.dump.tensors.store import write_npy
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import replacing, write_file
from msprobe_core.monitor.output.appending import set_aside
from msprobe_core.numerics.summary import summarise
from msprobe_core.plugins import Plugins
from msprobe_core.record.guard import WarnOnce
from msprobe_core.record.own_folder import claim_folder

_CONFIGURATIONS = "configurations.json"
_FILES = RunFiles("data/*/step*/rank*", r"data/[^/]+/step\d+/rank(\d*)", (_CONFIGURATIONS,))


class SingleSave:
    """Create one, then call its methods on the class from anywhere: `SingleSave.save({"logits": logits})`."""

    _latest: ClassVar["SingleSave | None"] = None
    _root: Path
    _claim: RunFolder | None = None

    def __init__(self, dump_path: str | os.PathLike[str], fmk: str = "pytorch") -> None:
        root, latest = Path(dump_path).expanduser().absolute(), SingleSave._latest
        if latest is None or latest._root != root:  # scripts repeat the line in each file that saves
            self._root, self._hooks, self._step = root, Plugins().hook_manager(fmk.lower()), 0
            self._saves: Counter[str] = Counter()
            self._warn_once = WarnOnce()
            if latest is not None and latest._claim is not None:
                latest._claim.release()
            SingleSave._latest = self

    @classmethod
    def save(cls, data: Mapping[str, Any]) -> None:
        """The nth save of a tag in a step is its micro-step n. A value is a tensor or a container of them."""
        saves = cls._current()._saves
        for tag in _checked(data):
            cls.save_ex({tag: data[tag]}, saves[tag])
            saves[tag] += 1

    @classmethod
    def save_ex(cls, data: Mapping[str, Any], micro_batch: int | None = None) -> None:
        self = cls._current()
        for tag, value in _checked(data).items():
            stem = file_name(str(tag), "")
            stem = stem if stem.strip(".") else f"_{stem}"
            folder = self._run_folder() / "data" / stem / f"step{self._step}" / f"rank{self._hooks.rank()}"
            folder /= "" if micro_batch is None else f"micro_step{int(micro_batch)}"
            folder.mkdir(parents=True, exist_ok=True)
            if earlier := [file for file in folder.iterdir() if file.suffix in (".npy", ".json")]:
                self._warn_once(stem, f"SingleSave got {tag!r} twice for one place. The first files have a time added.")
                for file in earlier:
                    set_aside(file)
            described = self._write(folder, stem, value)
            write_file(folder / f"{stem}.json", json.dumps({"data": described}, indent=4))

    @classmethod
    def step(cls) -> None:
        cls._current()._step += 1
        cls._current()._saves.clear()

    @classmethod
    def save_config(cls, data: Mapping[str, Any]) -> None:
        write_file(cls._current()._run_folder() / _CONFIGURATIONS, json.dumps(data, indent=4, default=str))

    @classmethod
    def _current(cls) -> "SingleSave":
        if SingleSave._latest is None:
            raise MsprobeError("Say where to save first: SingleSave(dump_path).")
        return SingleSave._latest

    def _run_folder(self) -> Path:
        """Claimed at the first save, since a process may learn its rank only after it has made this object."""
        if self._claim is not None and self._claim.rank != self._hooks.rank():
            self._claim.release()
            self._claim = None
        if self._claim is None:
            self._claim = claim_folder(self._root, self._hooks, _FILES)
        return self._claim.root

    def _write(self, folder: Path, name: str, value: Any) -> Any:
        """Returns the statistics of each tensor, in containers like those of `value`."""
        if isinstance(value, Mapping):
            return {str(key): self._write(folder, f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._write(folder, f"{name}.{index}", item) for index, item in enumerate(value)]
        with self._hooks.shield():
            is_tensor = isinstance(value, self._hooks.tensors.type)
            array = self._hooks.tensors.to_numpy(value) if is_tensor else value
        if not isinstance(array, np.ndarray | np.number | np.bool_ | int | float | complex):
            self._warn_once(f"type of {name}", f"SingleSave leaves out {name!r}, which is a {type(value).__name__}.")
            return None
        array = np.asarray(array)
        with replacing(folder / file_name(name, ".npy")) as partial, partial.open("wb") as file:
            write_npy(file, array)
        numbers = summarise(array).overall(array.size) if array.size else [None] * 4
        return {**dict(zip(("max", "min", "mean", "norm"), numbers)), "shape": array.shape}


def _checked(data: Any) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise MsprobeError(f'SingleSave takes a dict such as {{"logits": tensor}}, not a {type(data).__name__}.')
    return data
