"""Join Megatron's shards into whole weights under Megatron Core's names."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

from msprobe_core.checkpoint.pytorch import Saved, items_of
from msprobe_core.checkpoint.weights import Weight, concatenate

_SHARD = re.compile(r"mp_rank_(\d+)((?:_\d+){0,2})")
_LAYER, _EXPERT = re.compile(r"(?<=\blayers\.)\d+"), re.compile(r"(?<=\blocal_experts\.)\d+")
_COLUMN_PARALLEL = re.compile(
    r"(linear_(qkv|fc1|q|kv|q_proj|q_up_proj|kv_up_proj)|word_embeddings|output_layer)\.(weight|bias)$"
)
_ROW_PARALLEL = re.compile(r"linear_(fc2|proj)\.weight$")
# The names of the legacy models and of TransformerEngine's fused layers.
_RENAMINGS = {
    r"language_model\.": "",
    "encoder": "decoder",
    "query_key_value": "linear_qkv",
    r"attention\.dense": "attention.linear_proj",
    r"self_attention\.dense": "self_attention.linear_proj",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
    "input_norm": "input_layernorm",
    r"self_attention\.linear_qkv\.layer_norm_(\w+)": r"input_layernorm.\1",
    r"mlp\.linear_fc1\.layer_norm_(\w+)": r"pre_mlp_layernorm.\1",
    "post_attention_(?:layer)?norm": "pre_mlp_layernorm",
    "final_norm": "final_layernorm",
    "word_embeddings_for_head": "output_layer",
    r"mlp\.local_experts": "mlp.experts.local_experts",
    r"experts\.(linear_fc\d)\.(weight|bias)(\d+)": r"experts.local_experts.\3.\1.\2",
}


def read_shards(folder: Path) -> dict[str, Weight]:
    """`folder` holds `mp_rank_{tensor}[_{pipeline}][_{expert}]`, each optional part where its size exceeds 1."""
    chunks: dict[tuple[int, int], dict[tuple[int, int], dict[str, Weight]]] = defaultdict(dict)
    found, sizes = set(), [1, 1, 1]
    for match in filter(None, (_SHARD.fullmatch(path.name) for path in sorted(folder.iterdir()))):
        saved = Saved(folder / match[0] / "model_optim_rng.pt")
        content = items_of(saved.content)
        args = items_of(getattr(content.get("args"), "state", None))
        sizes = [args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert")]
        if args.get("num_experts") and args.get("expert_tensor_parallel_size") not in (None, sizes[0]):
            raise ValueError("its experts have a tensor-parallel size of their own. Save it as torch_dist")
        numbers = [int(number) for number in match[2].split("_")[1:]]
        has_pipeline = len(numbers) == 2 or (len(numbers) == 1 and sizes[2] == 1)
        stage, expert_rank = (numbers[0] if has_pipeline else 0), (numbers[-1] if len(numbers) > has_pipeline else 0)
        found.add((int(match[1]), stage, expert_rank))
        for key in filter(re.compile(r"model\d*").fullmatch, map(str, content)):
            named = {core_name(name): weight for name, weight in saved.weights(content[key]).items()}
            chunks[int(key[5:] or 0), stage][expert_rank, int(match[1])] = named
    if absent := next((ranks for ranks in product(*map(range, sizes)) if ranks not in found), None):
        raise ValueError("the shard of tensor rank {}, pipeline rank {} and expert rank {} is missing".format(*absent))
    shards: dict[str, dict[int, list[Weight]]] = defaultdict(lambda: defaultdict(list))
    first_layer = 0
    for _, ranks in sorted(chunks.items()):  # virtual stages take turns along the pipeline
        for (expert_rank, tensor_rank), named in sorted(ranks.items()):
            first_expert = expert_rank * _count(_EXPERT, named)
            for name, weight in named.items():
                shards[_shift(_EXPERT, _shift(_LAYER, name, first_layer), first_expert)][tensor_rank].append(weight)
        first_layer += _count(_LAYER, named)
    return {name: _join(name, shards) for name in shards}


def unstack(weights: dict[str, Weight]) -> dict[str, Weight]:
    """The format `torch_dist` stacks the layers, and within them the experts, along new first axes."""
    for stacked, single in (
        (r"\blayers\.(?!\d)", "layers.{}."),
        (r"\bexperts\.experts\.", "experts.local_experts.{}."),
    ):
        for name in list(filter(re.compile(stacked).search, weights)):
            weight = weights.pop(name)
            for index in range(weight.shape[0]):
                part = weight.narrow(0, index, 1).with_axes(range(1, len(weight.shape)) or [0])
                weights[re.sub(stacked, single.format(index), name, count=1)] = part
    return {core_name(name): weight for name, weight in weights.items()}


def core_name(name: str) -> str:
    for old, new in _RENAMINGS.items():
        name = re.sub(rf"\b{old}\b", new, name)
    return name


def _join(name: str, shards: dict[str, dict[int, list[Weight]]]) -> Weight:
    versions = []
    for parts in zip(*shards[name].values()):  # one for each expert rank or stage that holds the name
        if _ROW_PARALLEL.search(name):
            versions.append(concatenate(parts, 1))
        elif _is_gated(name, shards):  # each shard holds its part of the gate, then its part of the other half
            half = parts[0].shape[0] // 2
            versions.append(concatenate([part.narrow(0, start, half) for start in (0, half) for part in parts], 0))
        else:
            versions += [concatenate(parts, 0)] if _COLUMN_PARALLEL.search(name) else parts
    return replace(versions[0], replicas=tuple(versions[1:]))


def _is_gated(name: str, shards: dict[str, dict[int, list[Weight]]]) -> bool:
    second = re.sub(r"linear_fc1\.(weight|bias)$", "linear_fc2.weight", name)
    return second != name and second in shards and shards[name][0][0].shape[0] == 2 * shards[second][0][0].shape[1]


def _count(pattern: re.Pattern[str], named: dict[str, Weight]) -> int:
    return max((int(match[0]) + 1 for match in map(pattern.search, named) if match), default=0)


def _shift(pattern: re.Pattern[str], name: str, offset: int) -> str:
    return pattern.sub(lambda match: str(int(match[0]) + offset), name, count=1)
