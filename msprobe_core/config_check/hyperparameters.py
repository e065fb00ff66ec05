"""Compare the settings in two packs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msprobe_core.account import Doubt
from msprobe_core.config_check.environment import VARIABLES
from msprobe_core.config_check.harmless import can_change_numbers
from msprobe_core.config_check.pack import DYNAMIC, FILES, STATIC, Pack, PackedFile
from msprobe_core.config_check.scripts import is_document
from msprobe_core.config_check.settings import pair_keys, setting_meaning
from msprobe_core.config_check.values import meaning
from msprobe_core.config_check.verdict import SettingsVerdict, SheetRow, against, some_of, spelt

Settings = dict[str, Any]
Pairing = tuple[str, str, str]

_SOURCES = {STATIC: "scripts or configuration files", DYNAMIC: "the running job"}


def compare_settings(bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> Iterator[SheetRow]:
    for member, source in _SOURCES.items():
        ours, theirs = bench.read(member), cmp.read(member)
        holders = [side for side, pack in (("bench", bench), ("cmp", cmp)) if member in pack.members]
        if len(holders) == 1 and (ours or theirs):
            if member == DYNAMIC and bench.names("dataset") and cmp.names("dataset"):
                verdict.notes.append("The job's command line is not compared: mindstudio-probe does not pack it.")
            else:
                message = f"only {holders[0]} holds the settings of {source}"
                verdict.doubts.append(Doubt("one_sided_settings", message, "pack both runs alike"))
        if len(holders) < 2:
            continue
        if member == STATIC and FILES in bench.members and FILES in cmp.members:
            files = [pack.read(FILES, list[PackedFile]) for pack in (bench, cmp)]
            ours, theirs = _by_file(*files)
            _note_what_is_left_open([*files[0], *files[1]], verdict)
        unequal = list(_unequal(ours, theirs))
        if member in bench.unread or member in cmp.unread:
            unequal = _without_misread(unequal, member, bench, cmp, verdict)
        for pairing in unequal:
            yield _row(member, pairing, ours, theirs)


def _unequal(ours: Settings, theirs: Settings) -> Iterator[Pairing]:
    for key, other, how in pair_keys(ours, theirs):
        name = key or other
        default = VARIABLES.get(name.rpartition("export ")[2])
        if not how and default is not None and meaning((ours | theirs)[name]) == meaning(default):
            continue  # a variable that is set to what it means when it is not set
        # Names that are only alike may be different settings.
        if how not in ("pure name", "mapping") or _values_differ((key, other, how), ours, theirs):
            yield key, other, how


def _values_differ(pairing: Pairing, ours: Settings, theirs: Settings) -> bool:
    key, other, how = pairing
    return bool(how) and setting_meaning(key, ours[key], how) != setting_meaning(other, theirs[other], how)


def _row(member: str, pairing: Pairing, ours: Settings, theirs: Settings) -> SheetRow:
    key, other, how = pairing
    given = [(name, side[name]) for name, side in ((key, ours), (other, theirs)) if name]
    matters = any(can_change_numbers(name, *(value for _, value in given)) for name, _ in given)
    level = "error" if _values_differ(pairing, ours, theirs) else "warning"
    values = [spelt(side[name]) if name else None for name, side in ((key, ours), (other, theirs))]
    cells = [Path(member).name, key or None, other or None, *values, how or None, level]
    return SheetRow(cells, level, against(key, other, ours.get(key), theirs.get(other)), matters)


def _by_file(ours: list[PackedFile], theirs: list[PackedFile]) -> tuple[Settings, Settings]:
    """Each side's settings. A key is named with its file wherever another file could be meant."""
    sides: tuple[Settings, Settings] = ({}, {})
    for wants_documents in (False, True):
        groups = [[file for file in files if is_document(file.name) == wants_documents] for files in (ours, theirs)]
        labels = _pair_files(*([file.name for file in group] for group in groups))
        has_several = max(map(len, groups)) > 1
        for settings, group, partners in zip(sides, groups, labels):
            for file in group:
                is_labelled = has_several and file.name in partners
                label = partners.get(file.name, file.name)
                for key, value in file.settings.items():
                    settings[f"{label}: {key}" if is_labelled or key in settings else key] = value
    return sides


def _pair_files(ours: list[str], theirs: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """For each side, the name in bench of each file that has a partner. Files pair by name, then by their order."""
    pairs = [(name, name) for name in ours if name in theirs]
    left = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
    if len(left[0]) == len(left[1]):
        pairs += zip(*left)
    return {name: name for name, _ in pairs}, {other: name for name, other in pairs}


def _note_what_is_left_open(files: list[PackedFile], verdict: SettingsVerdict) -> None:
    if keys := [key for file in files for key in file.unresolved if can_change_numbers(key)]:
        names = some_of(list(dict.fromkeys(keys)))
        verdict.notes.append(f"Compared by their text, since only a run could tell their values: {names}.")
    if keys := [key for file in files for key in file.files if can_change_numbers(key)]:
        names = some_of(list(dict.fromkeys(keys)))
        verdict.notes.append(f"Files that are compared by name only, unless you pack them too: {names}.")


def _without_misread(
    unequal: list[Pairing], member: str, bench: Pack, cmp: Pack, verdict: SettingsVerdict
) -> list[Pairing]:
    """An older pack hid some values and followed no branch. A difference that this explains is not one."""
    sides = [pack.read(member if member in pack.unread else f"as_written/{member}") for pack in (bench, cmp)]
    if member in bench.unread and member in cmp.unread:
        kept, excused = unequal, sorted(bench.unread[member] | cmp.unread[member])
    else:
        unread = bench.unread.get(member, set()) | cmp.unread.get(member, set())
        confirmed = {name for pairing in _unequal(*sides) for name in pairing[:2] if name} - unread
        kept = [pairing for pairing in unequal if confirmed.intersection(pairing[:2])]
        excused = [key or other for key, other, how in unequal if (key, other, how) not in kept]
    if excused:
        names = some_of(sorted(excused, key=lambda name: name.endswith(")")))
        verdict.notes.append(f"Not compared, since an older pack does not hold them in full (pack it again): {names}.")
    return kept
