"""One step of one rank as one file: a tar.xz of its dump, whose bytes depend on nothing but the run."""

import io
import json
import lzma
import tarfile
from pathlib import Path
from typing import Any

from msprobe_core.dump.reader import LARGEST_FILE
from msprobe_core.dump.stacks import parse_frames
from msprobe_core.dump.tensors.blocks import BLOCK_FILE
from msprobe_core.errors import MsprobeError

_FILES = ("dump.json", "stack.json", "construct.json", BLOCK_FILE)
_LFS_POINTER = b"version https://git-lfs"


def pack(folder: Path) -> bytes:
    """Of a rank's folder."""
    contents = {name: (folder / name).read_bytes() for name in _FILES if (folder / name).exists()}
    first_line, _, records = contents["dump.json"].partition(b",\n")
    header = _repeatable(json.loads(first_line + b"}"), json.loads(contents["stack.json"]))
    contents["dump.json"] = json.dumps(header, separators=(",", ":")).encode()[:-1] + b",\n" + records
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return lzma.compress(buffer.getvalue())


def unpack(packed: bytes, folder: Path) -> None:
    """Only the files of a dump are written, under names of our own. The error says what is wrong with the file."""
    if packed.startswith(_LFS_POINTER):
        raise MsprobeError("it is a Git LFS pointer, so run `git lfs pull`")
    try:
        with lzma.open(io.BytesIO(packed)) as stream:
            content = stream.read(LARGEST_FILE)  # to its end, where the checksum is
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            members = {member.name: member for member in archive if member.isreg() and not member.issparse()}
    except (lzma.LZMAError, tarfile.TarError, EOFError) as error:
        raise MsprobeError(f"it is damaged ({error}), so restore it from version control") from None
    if "dump.json" not in members:
        raise MsprobeError("it holds no dump.json, so restore it from version control")
    folder.mkdir(parents=True)
    for name in _FILES:
        if member := members.get(name):
            (folder / name).write_bytes(content[member.offset_data : member.offset_data + member.size])


def _repeatable(header: dict[str, Any], stacks: dict[str, Any]) -> dict[str, Any]:
    """Without the time, the number of cores, and the libraries that only other tests have imported."""
    packages = {frame.file.partition("/")[0] for _, frames in stacks.values() for frame in parse_frames(frames)}
    environment = {key: value for key, value in header["environment"].items() if key not in ("msprobe", "threads")}
    environment["libraries"] = {name: own for name, own in environment["libraries"].items() if name in packages}
    return {key: value for key, value in header.items() if key != "started"} | {"environment": environment}
