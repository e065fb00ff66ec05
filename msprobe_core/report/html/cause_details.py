"""What a cause's card shows beyond the verdict: the way to the call, its code, its settings and its difference."""

import msgspec

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.locate.site import unpaired_calls
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.records import Call
from msprobe_core.dump.stacks import source_lines
from msprobe_core.report.html.gallery import cause_pictures
from msprobe_core.report.html.run_data import settings_of

_MOST_CONTEXTS = 50  # of one step and rank; a page has fewer cards than this
_MOST_PICTURES = 5  # each reads two tensors again


class Setting(msgspec.Struct):
    name: str
    """Both runs' names for it, if they differ."""
    target: str | None
    golden: str | None
    blamed: bool = False


class CauseContext(msgspec.Struct):
    way: list[tuple[str, str]]
    """The record and the label of each call from the root down to this one."""
    code: str
    golden_code: str = ""
    golden_instead: str = ""
    """For a call without a partner: the golden run's call on the way to the same tensor, whose line is shown."""
    settings: list[Setting] = []
    pictures: bytes = b""
    is_faint: bool = False
    """Whether rounding would explain its error, so that it is blamed on other evidence."""


def contexts(diagnosis: Diagnosis) -> dict[str, CauseContext]:
    """By the name of the record that a cause may blame."""
    partner = diagnosis.pairing.partner
    found = {}
    for call in [call for call in diagnosis.objections if call.kind == "optimizer"][:_MOST_CONTEXTS]:
        reasons = "; ".join(objection.message for objection in diagnosis.objections[call] if objection.decisive)
        code = _code(call.source, call), _code(partner[call].source, partner[call])
        found[call.name] = CauseContext(_way(call), *code, settings=_settings(diagnosis, call, reasons))
    by_name = {call.name: call for call in diagnosis.target.calls} if diagnosis.findings else {}
    for number, (finding, cause) in enumerate(diagnosis.findings[:_MOST_CONTEXTS]):
        observed = finding.value
        record = by_name.get(cause.record, observed.call)
        call = record.forward or record
        lone = [
            other_call
            for other_call in unpaired_calls(diagnosis.pairing, observed)[1]
            if other_call.source == cause.golden_source
        ]
        context = CauseContext(
            way=_way(call),
            code=_code(cause.source, call, observed.call),
            golden_code=_code(cause.golden_source, partner.get(call), partner.get(observed.call), *lone[:1]),
            golden_instead=lone[0].name if lone and cause.golden_record is None else "",
            settings=_settings(diagnosis, call, cause.message),
            is_faint=observed.error <= diagnosis.rounding,
        )
        if number < _MOST_PICTURES:
            context.pictures = cause_pictures(diagnosis, observed)
        found.setdefault(cause.record, context)
    return found


def lone_context(record: Call, vocabulary: Vocabulary) -> CauseContext:
    """For a call of a dump that is shown by itself."""
    call = record.forward or record
    settings = [Setting(own, value, None) for own, value in settings_of(vocabulary, call).values()]
    return CauseContext(_way(call), _code(call.source, call), settings=settings)


def _settings(diagnosis: Diagnosis, call: Call, reason: str) -> list[Setting]:
    """Those of the call, or of the module around it if the reason speaks of that module's."""
    pairing = diagnosis.pairing
    if call.parent and any(objection.message in reason for objection in diagnosis.objections.get(call.parent, ())):
        call = call.parent
    other = pairing.partner.get(call)
    ours = settings_of(pairing.target.vocabulary, call)
    theirs = settings_of(pairing.golden.vocabulary, other) if other else {}
    settings = []
    for name in ours | theirs:
        (own, value), (other_name, other_value) = ours.get(name, ("", None)), theirs.get(name, ("", None))
        differs = None not in (value, other_value) and value != other_value
        named = any(f" {words} " in f" {reason}" for words in (f"{own} is", f"is {value} here and {other_value}"))
        spellings = " / ".join(dict.fromkeys(filter(None, (own, other_name))))
        settings.append(Setting(spellings, value, other_value, differs and named))
    return sorted(settings, key=lambda setting: (not setting.blamed, None in (setting.target, setting.golden)))


def _way(call: Call) -> list[tuple[str, str]]:
    way, outer = [], ""
    for around in [*reversed(call.ancestors()), call]:
        is_named = around.kind == "module" and around.module
        way.append((around.name, around.module.removeprefix(f"{outer}.") if is_named else around.op))
        outer = around.module
    return way


def _code(source: str, *calls: Call | None) -> str:
    """The text of a source line, as it was when one of the calls was recorded."""
    return source_lines(frame for call in calls if call for frame in call.stack).get(source, "")
