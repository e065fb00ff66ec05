"""Check that the replicas of a weight agree across data-parallel ranks.

Each rank notes a digest of each weight in a file, and the files are compared. A collective of the monitor's own would
hang the very job in which one rank has lost step with the others.
"""

import heapq
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import msgspec

from msprobe_core.account import Doubt
from msprobe_core.monitor.alerts.anomalies import Anomaly
from msprobe_core.monitor.output.appending import append, set_aside
from msprobe_core.monitor.output.folders import FORMAT, Manifest, RankFolder, find_folders
from msprobe_core.monitor.sampling.weights import WeightStep
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.summary import Summary

_FILE = "replicas.jsonl"
# Scaling a gradient rotates its fingerprint by at most 2⁻⁸; adding another rank's gradient rotates it far more.
_SAME_DIRECTION = 0.01
_LINES_AT_ONCE = 64


class _Header(msgspec.Struct, tag=True):
    format: int
    group: str
    """Equal on the ranks that hold replicas of each other."""
    weights: list[tuple[int, str]]
    """The stage and the name of each weight in the lines that follow."""


class _Step(msgspec.Struct, tag=True):
    step: int
    digests: list[str]
    unreduced: list[int]
    """The weights whose gradient reached the optimizer as this rank's backward pass had left it."""


class _Entry(NamedTuple):
    folder: RankFolder
    header: _Header
    line: _Step


def digest(summary: Summary | None) -> str:
    return "" if summary is None else f"{zlib.crc32(repr(summary).encode()):08x}"


class ReplicaLog:
    """Writes this rank's digests, and follows those of the nearest lower rank of its group."""

    def __init__(self, folder: RankFolder, group: str, started: float) -> None:
        self._folder = folder
        self._group = group
        self._started = started
        self._header: _Header | None = None
        self._recent: deque[_Entry] = deque(maxlen=_LINES_AT_ONCE)
        self._neighbour: _ReplicaReader | None = None
        self._count = 0

    def write(self, number: int, steps: Sequence[WeightStep]) -> None:
        if self._header is None:
            set_aside(self._folder.path / _FILE)
        header = _Header(FORMAT, self._group, [(step.part.stage, step.part.name) for step in steps])
        digests = [digest(step.updated.summary if step.updated else None) for step in steps]
        line = _Step(number, digests, [index for index, step in enumerate(steps) if _is_unreduced(step)])
        lines = [line] if header == self._header else [header, line]
        append(self._folder.path / _FILE, msgspec.json.Encoder().encode_lines(lines))
        self._header = header
        self._recent.append(_Entry(self._folder, header, line))

    def disagreements(self) -> Iterator[Anomaly]:
        """Differences from the neighbouring rank, in the steps that it has written since the last call."""
        self._count += 1
        if self._neighbour is None and self._count.bit_count() == 1:  # back off: its folder may be on another disk
            self._neighbour = self._find_neighbour()
        if self._neighbour is not None and self._recent:
            own = {entry.line.step: entry for entry in self._recent}
            for theirs in self._neighbour.entries(until=self._recent[-1].line.step):
                if theirs.line.step in own:
                    yield from _compare([theirs, own[theirs.line.step]], set())

    def _find_neighbour(self) -> "_ReplicaReader | None":
        lower = [folder for folder in find_folders(self._folder.path.parent) if folder.rank < self._folder.rank]
        for folder in sorted(lower, key=lambda folder: -folder.rank):
            path = folder.path / _FILE
            if path.exists() and path.stat().st_mtime > self._started and _group_of(folder) == self._group:
                return _ReplicaReader(folder)
        return None


def compare_replicas(folders: Sequence[RankFolder], doubts: list[Doubt]) -> Iterator[Anomaly]:
    """For each weight, the first step after which its replicas differ. Damaged files are added to `doubts`."""
    groups: dict[str | None, list[_ReplicaReader]] = {}
    readers = {folder: _ReplicaReader(folder) for folder in folders if (folder.path / _FILE).exists()}
    for folder, reader in readers.items():
        groups.setdefault(_group_of(folder), []).append(reader)
    for members in (members for group, members in groups.items() if group is not None and len(members) > 1):
        reported: set[tuple[int, str]] = set()
        merged = heapq.merge(*(reader.entries() for reader in members), key=lambda entry: entry.line.step)
        for _, entries in groupby(merged, lambda entry: entry.line.step):
            yield from _compare(list(entries), reported)
    for folder, reader in readers.items():
        if reader.is_damaged or reader in groups.get(None, []):
            doubts.append(Doubt("unreadable", f"{folder.path / _FILE} is damaged", "copy it again", rank=folder.rank))


class _ReplicaReader:
    """Resumes at its last offset, and keeps no file open: there may be thousands of ranks."""

    def __init__(self, folder: RankFolder) -> None:
        self._folder = folder
        self.is_damaged = False
        self._offset = 0
        self._header: _Header | None = None

    def entries(self, until: float = float("inf")) -> Iterator[_Entry]:
        while lines := self._next_lines():
            for text in lines:
                try:
                    line = msgspec.json.decode(text, type=_Header | _Step)
                except msgspec.DecodeError:
                    line = None
                if isinstance(line, _Step) and line.step > until:
                    return
                self._offset += len(text)
                if isinstance(line, _Header):
                    self._header = line
                elif line is not None and self._header and len(line.digests) == len(self._header.weights):
                    yield _Entry(self._folder, self._header, line)
                else:
                    self.is_damaged = True

    def _next_lines(self) -> list[bytes]:
        try:
            with (self._folder.path / _FILE).open("rb") as file:
                file.seek(self._offset)
                return [line for line in islice(file, _LINES_AT_ONCE) if line.endswith(b"\n")]
        except FileNotFoundError:
            return []


def _group_of(folder: RankFolder) -> str | None:
    return next((entry.header.group for entry in _ReplicaReader(folder).entries()), None)


def _is_unreduced(step: WeightStep) -> bool:
    before, after = step.unreduced and step.unreduced.summary, step.gradient and step.gradient.summary
    if not (before and after and before.norm):
        return False
    return fingerprint.distance(before.fingerprint, 1, after.fingerprint, 1) < _SAME_DIRECTION


def _compare(entries: list[_Entry], reported: set[tuple[int, str]]) -> Iterator[Anomaly]:
    weights = entries[0].header.weights
    entries = [entry for entry in entries if entry.header.weights == weights]
    if all(entry.line.digests == entries[0].line.digests for entry in entries):
        return
    for index, (stage, name) in enumerate(weights):
        counts = Counter(entry.line.digests[index] for entry in entries if entry.line.digests[index])
        if len(counts) < 2 or (stage, name) in reported:
            continue
        reported.add((stage, name))
        suspects, reason = _suspects(entries, index, counts)
        for suspect in suspects:
            rank, manifest = suspect.folder.rank, suspect.folder.manifest() or Manifest()
            other = next(entry for entry in entries if entry.line.digests[index] != suspect.line.digests[index])
            yield Anomaly(
                rank=rank,
                step=suspect.line.step,
                pp_stage=manifest.pp_stage,
                vpp_stage=stage,
                call_id=len(weights) - index,
                tag_name=f"{stage}:{name}/rank{rank}/replicas",
                message=f"{name} on rank {rank} differs from its replica on rank {other.folder.rank}: {reason}.",
                group_mates=manifest.group_mates,
            )


def _suspects(entries: list[_Entry], index: int, counts: Counter[str]) -> tuple[list[_Entry], str]:
    unreduced = [entry for entry in entries if index in entry.line.unreduced]
    if 0 < len(unreduced) < len(entries):
        return unreduced, "this rank stepped with its own gradient, not the reduced one"
    (usual, most), (_, second) = counts.most_common(2)
    others = [entry for entry in entries if entry.line.digests[index] != usual]
    if most > second:
        return others, "most ranks agree with each other"
    return others, "no rank reduced its gradient" if unreduced else "either may be the wrong one"
