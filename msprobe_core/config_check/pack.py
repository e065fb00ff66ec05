"""The zip file that describes one run, which all of its ranks write to."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.config_check.environment import installed_packages, numeric_variables, without_secrets
from msprobe_core.config_check.scripts import read_hyperparameters
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.locks import take_lock

LARGEST_PACK = 1 << 30  # bytes, unpacked
_MEMBER = re.compile(
    r"env|pip|hyperparameters/hyperparameters_(static|dynamic)\.json|(random|seeds)/rank\d{1,9}\.json"
    r"|(fingerprints/)?(dataset|weights)/step\d{1,9}/rank\d{1,9}/(dataset|weight)\.json"
)


def static_members(files: Iterable[Path]) -> dict[str, Any]:
    """What is known without running anything."""
    members: dict[str, Any] = {"env": numeric_variables(os.environ), "pip": installed_packages()}
    settings = read_hyperparameters(files)
    return members | ({"hyperparameters/hyperparameters_static.json": settings} if settings else {})


def add_members(path: Path, members: Mapping[str, Any], is_stale: Callable[[str], bool] | None = None) -> None:
    """Add JSON or text, after removing the members that `is_stale` selects."""
    encoded = {name: _encode(content) for name, content in members.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        take_lock(file)
        if file.read(1) and not zipfile.is_zipfile(file):
            raise MsprobeError(f"{path} exists and is not a pack. Remove it, or give another path.")
        if is_stale is not None and file.tell():
            with zipfile.ZipFile(file) as archive:
                names = list(filter(_MEMBER.fullmatch, archive.namelist()))
                if archive.namelist() and not names:
                    raise MsprobeError(f"{path} is a zip file of something else. Give another path.")
                encoded = {name: archive.read(name) for name in names if not is_stale(name)} | encoded
            file.truncate(0)
            file.seek(0)
        with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
            for name, content in encoded.items():
                archive.writestr(name, content)


class Pack:
    """One of ours or of mindstudio-probe. Members with other names are ignored, so none is written anywhere."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(info.file_size for info in archive.infolist()) > LARGEST_PACK:
                    raise MsprobeError(f"{path} unpacks to more than {LARGEST_PACK >> 30} GiB, which no pack does.")
                self.members = {name: archive.read(name) for name in filter(_MEMBER.fullmatch, archive.namelist())}
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
            raise MsprobeError(f"{path} is not a whole zip file ({error}). Copy or pack it again.") from None
        if not self.members:
            raise MsprobeError(f"{path} is not a pack. Make one with `msprobe config_check -d`.")
        if "env" in self.members:  # those of mindstudio-probe hold the whole environment
            self.members["env"] = _encode(numeric_variables(self.read("env")))
        for name in [name for name in self.members if name.startswith("hyperparameters")]:
            self.members[name] = _encode(self.read(name))

    def read(self, name: str, kind: Any = dict[str, Any]) -> Any:
        """Empty if the pack lacks the member."""
        try:
            return msgspec.convert(json.loads(self.members.get(name, b"{}")), kind)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise MsprobeError(f"{self.path}: its member {name} is damaged ({error}). Pack it again.") from None

    def names(self, prefix: str) -> set[str]:
        return {name for name in self.members if name.startswith(prefix)}

    def unpack(self, folder: Path) -> None:
        for name, content in self.members.items():
            write_file(folder / name, content)


def _encode(content: Any) -> bytes:
    content = without_secrets(content)
    return (content if isinstance(content, str) else json.dumps(content, indent=1)).encode(errors="replace")
