"""What a cause's card shows beyond the verdict: the way to the call, its code, its settings and its difference."""

import re
from pathlib import PurePosixPath

import msgspec

from msprobe_core.compare.diagnosis import Diagnosis
from msprobe_core.compare.side import Side
from msprobe_core.dump.model import Call
from msprobe_core.report.page_pictures import Picture, picture
from msprobe_core.report.page_tables import settings_of

_MOST_CONTEXTS = 50  # of one step and rank; a page has fewer cards than this
_MOST_PICTURES = 5  # each reads two tensors again
_FRAME = re.compile(r"File (.*), line (\d+), in .*?, \n (.*)", re.S)


class Setting(msgspec.Struct):
    name: str
    """Both runs' names for it, if they differ."""
    target: str | None
    golden: str | None
    objected: bool


class Context(msgspec.Struct):
    way: list[tuple[str, str]]
    """The record and the label of each call from the root down to this one."""
    code: dict[str, str]
    """The text of source lines, by `file:line`."""
    settings: list[Setting] = []
    picture: Picture | None = None


def contexts(diagnosis: Diagnosis) -> dict[str, Context]:
    """By the name of the record that a cause may blame."""
    blamed = [call for call in diagnosis.pairing.partner if call.kind == "optimizer"][:_MOST_CONTEXTS]
    found = {call.name: _context(diagnosis, call) for call in blamed}
    by_name = {call.name: call for call in diagnosis.target.calls} if diagnosis.findings else {}
    for number, (finding, cause) in enumerate(diagnosis.findings[:_MOST_CONTEXTS]):
        seen = finding.seen
        record = by_name.get(cause.record, seen.call)
        context = found.setdefault(cause.record, _context(diagnosis, record.forward or record))
        context.code |= _code(diagnosis.pairing.partner.get(seen.call), cause.golden_source)
        context.code |= _code(seen.call, cause.source) | _code(record.forward or record, cause.source)
        if number < _MOST_PICTURES and seen.target and seen.golden and context.picture is None:
            arrays = diagnosis.ruler.load(seen.target, seen.golden)
            scale = diagnosis.loss_scale if seen.phase == "backward" else 1.0
            context.picture = arrays and picture(*arrays, scale)
    return found


def lone_context(side: Side, record: Call) -> Context:
    """For a call of a dump that is shown by itself."""
    call = record.forward or record
    settings = [Setting(own, value, None, False) for own, value in settings_of(side, call).values()]
    return Context(_way(call), _code(call, call.source), settings)


def short_source(source: str) -> str:
    """The file with the folder that holds it, which tells two `model.py` apart."""
    return "/".join(PurePosixPath(source).parts[-2:]).replace("//", "/")


def _context(diagnosis: Diagnosis, call: Call) -> Context:
    pairing = diagnosis.pairing
    other = pairing.partner.get(call)
    ours, theirs = settings_of(pairing.target, call), settings_of(pairing.golden, other) if other else {}
    objections = [objection.message for objection in diagnosis.objections.get(call, ())]
    settings = []
    for name in ours | theirs:
        (own, value), (other_name, other_value) = ours.get(name, ("", None)), theirs.get(name, ("", None))
        spellings = " / ".join(dict.fromkeys(filter(None, (own, other_name))))
        differs = None not in (value, other_value) and value != other_value
        settings.append(Setting(spellings, value, other_value, differs and bool(objections)))
    settings.sort(key=lambda setting: (not setting.objected, None in (setting.target, setting.golden)))
    return Context(_way(call), _code(call, call.source) | _code(other, other.source if other else ""), settings)


def _way(call: Call) -> list[tuple[str, str]]:
    way, outer = [], ""
    for one in [*reversed(call.ancestors()), call]:
        is_named = one.kind == "module" and one.module
        way.append((one.name, one.module.removeprefix(f"{outer}.") if is_named else one.op))
        outer = one.module
    return way


def _code(call: Call | None, source: str) -> dict[str, str]:
    frames = (_FRAME.match(str(frame)) for frame in (call.stack if call else ()))
    return {source: match[3].strip() for match in frames if match and f"{match[1]}:{match[2]}" == source}
