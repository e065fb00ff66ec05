"""`replicas_disagree`: ranks that should hold the same tensor do not, and some of them are right."""

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason


def replicas_disagree(blamed: Blamed) -> LayoutReason | None:
    assembly = blamed.assembly
    right = [number for number, copy in blamed.copies.items() if blamed.is_right(copy)]
    if assembly.chosen is None or not right:
        return None
    wrong, good = (assembly.versions[number][0].piece.rank for number in (assembly.chosen, right[0]))
    message = f"the replicas of {blamed.label} disagree: rank {good} has the right values, and rank {wrong} has others"
    return LayoutReason("replicas_disagree", message, {"right_rank": good})
