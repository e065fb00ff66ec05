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

from msprobe_core.config_check.environment import VARIABLES, installed_packages, numeric_variables, read_packages
from msprobe_core.config_check.scripts import UNREAD, is_document, read_settings
from msprobe_core.config_check.values import conceal_name, conceal_setting, is_known
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.free_text import conceal, digest
from msprobe_core.io.locks import take_lock

LARGEST_PACK = 1 << 30  # bytes, unpacked
STATIC = "hyperparameters/hyperparameters_static.json"
DYNAMIC = "hyperparameters/hyperparameters_dynamic.json"
FILES = "files.json"
_MEMBER = re.compile(
    r"env|pip|files\.json|(as_written/)?hyperparameters/hyperparameters_(static|dynamic)\.json"
    r"|(random|seeds)/rank\d{1,9}\.json"
    r"|(fingerprints/)?(dataset|weights)/step\d{1,9}/rank\d{1,9}/(dataset|weight)\.json"
)
_FRAME = re.compile(r"File (.*?), line (\d+), in (\S+?),\s*(.*)", re.DOTALL)


class PackedFile(msgspec.Struct):
    """A script or a configuration file."""

    name: str
    settings: dict[str, Any]
    unresolved: list[str]
    """The keys whose values only a run could tell. Each is a digest of the text that it depends on."""
    files: list[str]
    """The keys whose values name a configuration file that is not in the pack."""


class RandomCalls(msgspec.Struct):
    count: int
    stack: list[str]


def static_members(files: Iterable[Path]) -> dict[str, Any]:
    """What is known without running anything."""
    members: dict[str, Any] = {"env": os.environ, "pip": installed_packages()}
    paths = list(dict.fromkeys(files))
    packed = []
    merged: dict[str, Any] = {}
    as_written: dict[str, Any] = {}
    for path in paths:
        found = read_settings(path)
        namesakes = [other.resolve() for other in paths if other.name == path.name]
        name = ".".join(path.resolve().relative_to(os.path.commonpath(namesakes)).parts) or path.name
        name = name if conceal_name(name) == name else digest(path.stem) + path.suffix
        unresolved = [key for key, value in found.settings.items() if not is_known(value) or key.endswith(UNREAD)]
        named = [key for key, value in found.settings.items() if _names_another_file(value, paths)]
        keys = ([conceal_name(key) for key in group] for group in (unresolved, named))
        packed.append(PackedFile(name, conceal_setting(found.settings), *keys))
        merged |= {f"{key} (earlier)": merged[key] for key in found.settings if key in merged} | found.settings
        as_written |= found.as_written
    if merged:
        members |= {STATIC: merged, f"as_written/{STATIC}": as_written, FILES: msgspec.to_builtins(packed)}
    return members


def _names_another_file(value: Any, paths: list[Path]) -> bool:
    name = value.rpartition("/")[2] if isinstance(value, str) else ""
    return is_document(name) and all(path.name != name for path in paths)


def add_members(path: Path, members: Mapping[str, Any], is_stale: Callable[[str], bool] | None = None) -> None:
    """Add JSON or text, after removing the members that `is_stale` selects."""
    encoded = {name: _encode(name, content) for name, content in members.items()}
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
        self.unread: dict[str, set[str]] = {}
        """For the settings of packs without `as_written`, the keys whose values were hidden or not filled in."""
        for name in self.names("hyperparameters") - {name.partition("/")[2] for name in self.names("as_written")}:
            settings = {f"export {key}" if key in VARIABLES else key: item for key, item in self.read(name).items()}
            self.members[name] = json.dumps(settings).encode()
            keys = (key for key, item in settings.items() if re.search(r"<redacted>|`|\$(?!\{\w+[.:])", str(item)))
            self.unread[name] = set(map(conceal_name, keys))
        # Older packs hold text in clear, and those of mindstudio-probe the whole environment.
        for name in self.names(("env", "hyperparameters", "seeds")):
            self.members[name] = _encode(name, self.read(name))
        for name in self.names("random"):
            self.members[name] = _encode(name, msgspec.to_builtins(self.read(name, dict[str, list[RandomCalls]])))
        if "pip" in self.members:
            self.members["pip"] = _encode("pip", self.members["pip"].decode(errors="replace"))

    def read(self, name: str, kind: Any = dict[str, Any]) -> Any:
        """Empty if the pack lacks the member."""
        try:
            return msgspec.convert(json.loads(self.members.get(name, b"{}")), kind)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise MsprobeError(f"{self.path}: its member {name} is damaged ({error}). Pack it again.") from None

    def names(self, prefix: str | tuple[str, ...]) -> set[str]:
        return {name for name in self.members if name.startswith(prefix)}

    def unpack(self, folder: Path) -> None:
        for name, content in self.members.items():
            write_file(folder / name, content)


def _encode(name: str, content: Any) -> bytes:
    """A member with its free text concealed."""
    kind = name.partition("/")[0]
    if kind == "pip":
        return "".join(f"{package}={version}\n" for package, version in read_packages(content).items()).encode()
    if kind == "env":
        content = numeric_variables(content)
    elif kind in ("hyperparameters", "as_written"):
        content = conceal_setting(content)
    elif kind == "seeds":
        content = {op: list(map(_seed, seeds)) if isinstance(seeds, list) else seeds for op, seeds in content.items()}
    elif kind == "random":
        content = {
            op: [calls | {"stack": [_frame(frame) for frame in calls["stack"]]} for calls in sites]
            for op, sites in content.items()
        }
    return json.dumps(content, indent=1).encode()


def _seed(argument: Any) -> str:
    return str(argument) if str(argument).isdecimal() else conceal(str(argument))


def _frame(frame: str) -> str:
    """With the file's name for its path, and a digest for the line of code."""
    match = _FRAME.fullmatch(frame.strip())
    if match is None:
        return digest(frame)
    return f"File {Path(match[1]).name}, line {match[2]}, in {match[3]}, {digest(match[4])}"
