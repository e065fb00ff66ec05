"""Where one dump holds less than the other, compare it with the same part of the other."""

from dataclasses import replace
from typing import get_args

from msgspec import structs

from msprobe_core.dump.records import SECTIONS, Call, Dump
from msprobe_core.dump.schema import Content


def common_part(dump: Dump, other: Dump) -> Dump:
    # Leave out the ops' gradients. A fault in them still shows in their module's gradients.
    if other.holds("gradients_of_modules_only"):
        calls = [call for call in dump.calls if not (call.kind == "api" and call.is_backward)]
        header = structs.replace(dump.header, holds=_with_module_gradients(dump))
        dump = replace(dump, header=header, calls=linked({call: copy_of(call) for call in calls}))
    if other.holds("modules") or dump.level != "L1" or not dump.holds("modules"):
        return dump
    # The other dump knows weights only as inputs of ops. Drop the modules' values, so that this one does too.
    calls = [call for call in dump.calls if not (dump.is_extra(call) and call.is_backward)]
    copies = {call: _emptied(call) if dump.is_extra(call) else copy_of(call) for call in calls}
    header = structs.replace(dump.header, holds=("inner_ops", "outer_ops"))
    return replace(dump, header=header, calls=linked(copies), accumulated=[])


def _with_module_gradients(dump: Dump) -> tuple[Content, ...]:
    return tuple(held for held in get_args(Content) if dump.holds(held) or held == "gradients_of_modules_only")


def linked(copies: dict[Call, Call]) -> list[Call]:
    for index, (call, copy) in enumerate(copies.items()):
        copy.index = index
        copy.parent = copies[call.parent] if call.parent else None
        copy.forward = copies[call.forward] if call.forward else None
        copy.children = tuple(copies[child] for child in call.children)
        copy.backward = tuple(copies[record] for record in call.backward if record in copies)
    return list(copies.values())


def _emptied(call: Call) -> Call:
    return structs.replace(call, form=structs.replace(call.form, **dict.fromkeys(SECTIONS)), leaves=(), has_nulls=False)


def copy_of(call: Call) -> Call:
    copy = structs.replace(call)
    copy.leaves = tuple(structs.replace(leaf, call=copy) for leaf in call.leaves)
    return copy
