"""Compare a dump that has only ops with the same part of another, so that both know their weights in one way."""

from dataclasses import replace

from msgspec import structs

from msprobe_core.dump.records import SECTIONS, Call, Dump


def common_part(dump: Dump, other: Dump) -> Dump:
    """`dump` without the values of its extra module frames, if the other one has no modules to hold them against."""
    if other.holds("modules") or dump.level != "L1" or not dump.holds("modules"):
        return dump
    copies = {call: _copy(call, dump) for call in dump.calls if not (dump.is_extra(call) and call.is_backward)}
    for index, (call, copy) in enumerate(copies.items()):
        copy.index = index
        copy.parent = copies[call.parent] if call.parent else None
        copy.forward = copies[call.forward] if call.forward else None
        copy.children = tuple(copies[child] for child in call.children)
        copy.backward = tuple(copies[record] for record in call.backward if record in copies)
    header = structs.replace(dump.header, holds=("inner_ops", "outer_ops"))
    return replace(dump, header=header, calls=list(copies.values()), accumulated=[])


def _copy(call: Call, dump: Dump) -> Call:
    if dump.is_extra(call):
        return structs.replace(
            call, form=structs.replace(call.form, **dict.fromkeys(SECTIONS)), leaves=(), has_nulls=False
        )
    copy = structs.replace(call)
    copy.leaves = tuple(structs.replace(leaf, call=copy) for leaf in call.leaves)
    return copy
