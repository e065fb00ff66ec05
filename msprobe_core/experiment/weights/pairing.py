"""Which golden weight belongs in which of the target's, for given decisions."""

from collections import Counter
from collections.abc import Hashable

from msprobe_core.experiment.weights import by_names, fusion
from msprobe_core.experiment.weights.by_dataflow import DataflowPairing
from msprobe_core.experiment.weights.dataflow import Dataflow
from msprobe_core.experiment.weights.mapping import Mapped
from msprobe_core.experiment.weights.proposal import EVERY_CLUSTER, Decisions, PairingChoice, Proposal, distinct
from msprobe_core.experiment.weights.recipes import Recipe
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.numerics.grouping import grouped
from msprobe_core.ops.paths import INDEX


class WeightPairing:
    """`flow` holds the uses of both models' weights. Without it, only names and shapes pair them."""

    def __init__(self, mapped: Mapped, goldens: list[Slot], flow: Dataflow | None) -> None:
        self._mapped, self._goldens, self._flow = mapped, {slot.name: slot for slot in goldens}, flow
        self._named = by_names.namesakes(mapped.ours, mapped.theirs)
        if flow is not None:
            self._named = by_names.without_coincidences(self._named, mapped.ours, mapped.theirs)
            self._ours, self._theirs = _traced(*self._settled({}).free(), flow)
            self._bundlings = fusion.find_bundles(self._ours, self._theirs, flow)

    def propose(self, decisions: Decisions) -> Proposal:
        proposal = self._settled(decisions)
        if self._flow is not None:
            count = len(self._bundlings)
            bundles = self._bundlings[proposal.choose(PairingChoice("bundles", EVERY_CLUSTER, count, count, ()))]
            units = (_units(side, bundles) for side in (self._ours, self._theirs))
            DataflowPairing(proposal, self._flow, *units).pair()
            for slot, other in by_names.namesakes(*proposal.free()).items():
                proposal.pair(slot, other, "name")
        by_names.pair_lists(proposal)
        by_names.pair_buffers(proposal)
        self._turn_squares(proposal)
        return proposal

    def _settled(self, decisions: Decisions) -> Proposal:
        proposal = Proposal(self._mapped.ours, self._mapped.theirs, decisions)
        for slot, recipe in self._mapped.recipes.items():
            if slot not in self._mapped.functions and slot.label != "bias":
                proposal.follow(slot, [self._goldens[name] for name in recipe.golden], recipe, "mapping")
        for slot, other in self._named.items():
            if proposal.is_free(slot) and proposal.is_free(other):
                proposal.pair(slot, other, "name")
        return proposal

    def _turn_squares(self, proposal: Proposal) -> None:
        """A square matrix does not show its layout. Its class may, or that class's other weights, or the values."""
        partners = proposal.partners()
        oblong = [(slot, other) for slot, other in partners.items() if len(set(slot.axes)) == len(slot.axes) == 2]
        votes = Counter((_classes(slot, other), slot.axes != other.axes) for slot, other in oblong)
        for slot, other in partners.items():
            known = [side.output_axis is not None for side in (slot, other)]
            is_alike = slot.label == other.label and (slot.kind == other.kind or slot.name == other.name)
            if not slot.is_square or not slot.is_required or all(known) or (is_alike and not any(known)):
                continue
            classes = _classes(slot, other)
            if bool(votes[classes, True]) != bool(votes[classes, False]):
                is_turned = bool(votes[classes, True])
            else:
                key = slot.kind, slot.label, other.kind
                is_turned = bool(proposal.choose(PairingChoice(key, _cluster_of(slot, proposal, key), 2, 2, (slot,))))
            proposal.recipes[slot] = Recipe((other.name,), transpose=is_turned)


def _classes(slot: Slot, other: Slot) -> Hashable:
    return slot.kind, slot.label, other.kind, other.label


def _cluster_of(slot: Slot, proposal: Proposal, key: Hashable) -> Hashable:
    """The only matrix of a module shows its layout in that module's output. Several show theirs together."""
    matrices = [mate for mate in proposal.module_of(slot) if len(mate.axes) == 2]
    if len(matrices) == 1:
        return key
    clusters = (choice.cluster for choice in proposal.choices if set(choice.slots) & set(matrices))
    return next(clusters, INDEX.sub("*", slot.path))


def _traced(ours: list[Slot], theirs: list[Slot], flow: Dataflow) -> tuple[list[Slot], list[Slot]]:
    """The weights that the dataflow can place.

    Of a list of experts, each model runs those that its own router picks. A tied weight may have two names in one
    model only.
    """
    sides = []
    for side in (ours, theirs):
        lists = grouped((slot for slot in side if slot.is_required), lambda slot: slot.pattern).values()
        sides.append([slot for slots in lists if all(slot in flow.uses for slot in slots) for slot in slots])
    mine, yours = (Counter(slot.form for slot in side) for side in sides)
    firsts = {slot for side in sides for slot in distinct(side)}
    kept = [[slot for slot in side if slot in firsts or mine[slot.form] == yours[slot.form]] for side in sides]
    return kept[0], kept[1]


def _units(slots: list[Slot], bundles: list[fusion.Unit]) -> list[fusion.Unit]:
    bundle_of = {slot: bundle for bundle in bundles for slot in bundle}
    return list(dict.fromkeys(bundle_of.get(slot, (slot,)) for slot in slots))
