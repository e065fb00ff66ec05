"""A conversion may rename, fuse and cast, but by one rule that holds in every layer and that the names allow."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import combinations, permutations

from msprobe_core.checkpoint.findings import Fusion, WeightFinding, Weights
from msprobe_core.checkpoint.measures import is_rounded
from msprobe_core.checkpoint.names import PARAMETER_KINDS, module_of, numbers, pattern, role_words, split_parameter
from msprobe_core.checkpoint.quantised import quantisation_of
from msprobe_core.checkpoint.relations import Relation, relate
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.numerics.dtypes import numpy_dtype
from msprobe_core.numerics.grouping import grouped

_Breach = tuple[WeightFinding, Relation]
_ATTENTION = ["q", "k", "v"]


def with_breaches(
    findings: list[WeightFinding], target: Weights, golden: Weights, is_constant: Callable[[StoredWeight], bool]
) -> list[WeightFinding]:
    """Each finding that breaks a rule becomes a fault, and is no evidence for the later rules."""

    def could_be(name: str, other: str) -> bool:
        """Whether the target weight has the shape of a golden one, and other values."""
        ours, theirs = target[name], golden[other]
        return ours.squeezed().shape == theirs.squeezed().shape and relate(ours, theirs).status == "differs"

    def is_telling(found: WeightFinding) -> bool:
        """A vector of ones could have come from anywhere."""
        weight = golden[found.golden]
        is_named_alike = role_words(found.target) == role_words(found.golden)
        is_in_place = is_named_alike and numbers(found.target) == numbers(found.golden)
        return is_in_place or weight.size == 1 or not is_constant(weight)

    findings = _marked(findings, _against_names(_pairs(findings), could_be))
    findings = _marked(findings, _against_other_layers([*filter(is_telling, _pairs(findings))], could_be))
    findings = _marked(findings, _other_parameters([*filter(is_telling, _pairs(findings))], golden, could_be))
    findings = _marked(findings, _mixed_modules([*filter(is_telling, _pairs(findings))], could_be))
    for rule in (_fused_out_of_order, _fused_against_names, _fused_otherwise):
        findings = _marked(findings, rule(_fused(findings)))
    findings = _marked(findings, _layers_out_of_order([*filter(is_telling, _pairs(findings)), *_fused(findings)]))
    return _marked(findings, _other_forms(_pairs(findings), target, golden))


def paired_by_values_alone(findings: list[WeightFinding], golden: Weights) -> list[tuple[str, str]]:
    """The target and golden modules that could be swapped with a neighbour in every layer and break no rule."""
    modules = grouped(_pairs(findings), lambda found: tuple(split_parameter(name)[0] for name in found[:2]))
    alike: dict[Hashable, dict[tuple[str, str], list[set[str]]]] = {}
    for (ours, theirs), group in modules.items():
        names = group[0][:2]
        shapes = tuple(sorted(golden[found.golden].shape for found in group))
        if ours != theirs:
            layer = alike.setdefault((numbers(names[0]), shapes), {})
            label = tuple(split_parameter(pattern(name))[0] for name in names)
            layer[label[0], label[1]] = [set(role_words(f"{module}.weight")) for module in label]
    unsure: set[tuple[str, str]] = set()
    for layer in alike.values():
        for (first, first_words), (second, second_words) in combinations(layer.items(), 2):
            if not (_has_own_word(first_words, second_words) or _has_own_word(second_words, first_words)):
                unsure |= {first, second}
    return sorted(unsure)


def _has_own_word(words: list[set[str]], others: list[set[str]]) -> bool:
    """Whether both names of a pair have a word that the names of the other pair lack."""
    return bool(set.intersection(*words) - set.union(*others))


def _pairs(findings: list[WeightFinding]) -> list[WeightFinding]:
    return [found for found in findings if found.target and found.golden and not (found.is_fault or found.fusion)]


def _fused(findings: list[WeightFinding]) -> list[WeightFinding]:
    return [found for found in findings if found.fusion and not found.is_fault]


def _marked(findings: list[WeightFinding], breaches: Iterable[_Breach]) -> list[WeightFinding]:
    faults = {found[:2]: relation._replace(measured=found.relation.measured) for found, relation in breaches}
    return [found._replace(relation=faults.get(found[:2], found.relation)) for found in findings]


def _against_names(pairs: list[WeightFinding], could_be: Callable[[str, str], bool]) -> Iterator[_Breach]:
    """Two weights of a layer differ by the same words on both sides, but crosswise: `q_proj` holds `k_proj`."""
    for layer in grouped(pairs, lambda found: (numbers(found.target), numbers(found.golden))).values():
        words = {name: set(role_words(name)) for found in layer for name in found[:2]}
        renamed = [found for found in layer if words[found.target] != words[found.golden]]
        for first, second in permutations(renamed, 2):
            own = words[first.target] - words[second.target]
            is_crossed = own and own == words[second.golden] - words[first.golden]
            if is_crossed and all(map(str.isdecimal, own)):  # one side may count from 0, and the other from 1
                is_crossed = words[second.target] - words[first.target] == words[first.golden] - words[second.golden]
            if is_crossed and could_be(first.target, second.golden):
                yield first, Relation("misplaced", f"by its name it should hold the golden {second.golden}")


def _against_other_layers(pairs: list[WeightFinding], could_be: Callable[[str, str], bool]) -> Iterator[_Breach]:
    """A name takes one golden weight in most layers, and here another, although the usual one is in this layer too."""
    deepest = max((len(numbers(found.target)) for found in pairs), default=0)
    for depth in range(1, deepest + 1):  # by layer, then by layer and expert
        holders = {(pattern(found.golden, depth), numbers(found.golden)[:depth]): found for found in pairs}
        by_name = grouped(pairs, lambda found: pattern(found.target, depth))  # noqa: B023
        for group in by_name.values():
            sources = Counter(pattern(found.golden, depth) for found in group)
            if len(sources) == 1:
                continue
            for found in group:
                own = pattern(found.golden, depth)
                for usual in (source for source in sources if source != own and sources[source] >= sources[own]):
                    holder = holders.get((usual, numbers(found.golden)[:depth]))
                    is_neighbour = holder and numbers(holder.target)[:depth] == numbers(found.target)[:depth]
                    if holder and is_neighbour and could_be(found.target, holder.golden):
                        yield found, Relation("misplaced", f"as in other layers it should hold {holder.golden}")


def _other_parameters(
    pairs: list[WeightFinding], golden: Weights, could_be: Callable[[str, str], bool]
) -> Iterator[_Breach]:
    """A bias holds a weight, or a mean a variance, although the golden module has a bias or a mean that fits."""
    names = {split_parameter(name): name for name in golden}
    for found in pairs:
        kind, (module, source_kind) = split_parameter(found.target)[1], split_parameter(found.golden)
        due = names.get((module, kind))
        if due and kind != source_kind and kind in PARAMETER_KINDS and could_be(found.target, due):
            yield found, Relation("misplaced", f"by its name it should hold the golden {due}")


def _mixed_modules(pairs: list[WeightFinding], could_be: Callable[[str, str], bool]) -> Iterator[_Breach]:
    """A module has the weight of one golden module and the bias of another, and the bias of the first is elsewhere."""
    holders = {split_parameter(found.golden): found for found in pairs}
    for module, group in grouped(pairs, lambda found: split_parameter(found.target)[0]).items():
        known = [found for found in group if split_parameter(found.target)[1] in PARAMETER_KINDS]
        for found, sibling in permutations(known, 2):
            holder = holders.get((split_parameter(sibling.golden)[0], split_parameter(found.golden)[1]))
            if holder and split_parameter(holder.target)[0] != module and could_be(found.target, holder.golden):
                yield found, Relation("misplaced", f"{sibling.target} is from another module: {sibling.golden}")


def _fused_out_of_order(fused: list[WeightFinding]) -> Iterator[_Breach]:
    """Layers and experts may be renumbered, but keep their order."""
    parts = [(found, found.fusion, part) for found in fused if found.fusion for part in found.fusion.parts]
    parts.sort(key=lambda item: numbers(item[1].whole))
    for group in grouped(parts, lambda item: (item[1].is_target, pattern(item[1].whole), pattern(item[2]))).values():
        for (found, _, part), due in zip(group, sorted((item[2] for item in group), key=numbers)):
            if part != due:
                yield found, Relation("misplaced", f"it holds {part} in the place of {due}")


def _fused_against_names(fused: list[WeightFinding]) -> Iterator[_Breach]:
    """`gate_up_proj` begins with the gate, and queries, keys and values come in this order under any name."""
    for found in fused:
        assert found.fusion
        parts = list(dict.fromkeys(map(pattern, found.fusion.parts)))
        common = set.intersection(*(set(role_words(part)) for part in parts))
        order = [word for part in parts for word in role_words(part) if word not in common]
        named = [word for word in dict.fromkeys(role_words(found.fusion.whole)) if word in order]
        expected = [word for word in _ATTENTION if word in order] if set(order) <= set(_ATTENTION) else named
        if len(order) == len(parts) == len(expected) and order != expected:
            yield found, Relation("misplaced", f"{found.relation.detail}, not in the order {', '.join(expected)}")


def _fused_otherwise(fused: list[WeightFinding]) -> Iterator[_Breach]:
    """All layers fuse alike, and a bias as its matrix. Layers of other sizes can only have the same order."""
    items = [(found, found.fusion) for found in fused if found.fusion]

    def order(fusion: Fusion) -> Hashable:
        return fusion.axis, *dict.fromkeys((pattern(run.part), run.is_transposed) for run in fusion.runs)

    def runs(fusion: Fusion) -> Hashable:
        return tuple((pattern(module_of(run.part)), run.length) for run in fusion.runs)

    def sizes(fusion: Fusion) -> Hashable:
        lengths: Counter[str] = Counter()
        for run in fusion.runs:
            lengths[pattern(module_of(run.part))] += run.length
        return pattern(module_of(fusion.whole)), frozenset(lengths.items())

    groups = [(group, order) for group in grouped(items, lambda item: pattern(item[1].whole)).values()]
    groups += [(group, runs) for group in grouped(items, lambda item: sizes(item[1])).values()]
    for group, form in groups:
        forms = [form(fusion) for _, fusion in group]
        usual = Counter(forms).most_common(1)[0][0]
        example = group[forms.index(usual)][1].whole
        for (found, _), own in zip(group, forms):
            if own != usual:
                yield found, Relation("inconsistent", f"it is not fused as {example} is: {found.relation.detail}")


def _layers_out_of_order(findings: list[WeightFinding]) -> Iterator[_Breach]:
    """Whatever their names and forms, the weights of a later layer do not come from an earlier one."""
    links = [(*link, found) for found in findings for link in found.links() if numbers(link[0]) and numbers(link[1])]
    links.sort(key=lambda link: (numbers(link[0])[0], numbers(link[1])[0]))
    for group in grouped(links, lambda link: tuple(pattern(name).partition("*")[0] for name in link[:2])).values():
        furthest = group[0]
        for link in group:
            if numbers(link[1])[0] >= numbers(furthest[1])[0]:
                furthest = link
            else:
                yield link[2], Relation("misplaced", f"the earlier {furthest[0]} holds the later {furthest[1]}")


def _other_forms(pairs: list[WeightFinding], target: Weights, golden: Weights) -> Iterator[_Breach]:
    """A weight is cast or reshaped in all layers or in none."""

    def form(found: WeightFinding) -> Hashable:
        ours, theirs = target[found.target], golden[found.golden]
        dtypes = [source.stored.dtype if (source := quantisation_of(side)) else side.dtype for side in (ours, theirs)]
        return *dtypes, ours.shape, found.relation.status == "cast"

    def hides_rounding(found: WeightFinding) -> bool:
        """A weight that bfloat16 holds exactly stays equal when it is rounded."""
        weight = golden[found.golden]
        is_same = found.relation.status in ("equal", "renamed")
        return is_same and any(is_rounded(weight, weight, numpy_dtype(name)) for name in ("bfloat16", "float16"))

    def is_rounded_in_place(found: WeightFinding) -> bool:
        return found.relation.status == "cast" and target[found.target].dtype == golden[found.golden].dtype

    def kind(found: WeightFinding) -> Hashable:
        return pattern(found.target), pattern(found.golden), golden[found.golden].shape

    for group in grouped((found for found in pairs if _is_in_named_module(found.golden)), kind).values():
        if len(set(map(form, group))) > 1 and any(map(is_rounded_in_place, group)):
            group = [found for found in group if not hides_rounding(found)]
        group.sort(key=lambda found: found.relation.status not in ("equal", "renamed"))  # these win a tie
        usual = Counter(map(form, group)).most_common(1)[0][0]
        for found in group:
            if form(found) != usual:
                status, detail, _ = found.relation
                how = f"{status}: {detail}" if detail else "unchanged"
                yield found, Relation("inconsistent", f"unlike in other layers, it is {how}")


def _is_in_named_module(name: str) -> bool:
    """In a sequence, `0.bias` and `1.bias` may be of a linear layer and of a norm, which is often kept in float32."""
    return not module_of(name).rpartition(".")[2].isdecimal()
