"""Join Megatron's shards into whole weights under Megatron Core's names."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

from msprobe_core.checkpoint.contents import Checkpoint, put
from msprobe_core.checkpoint.measures import difference
from msprobe_core.checkpoint.pytorch import Saved, items_of
from msprobe_core.checkpoint.training_state import leave_out_training_state
from msprobe_core.checkpoint.weights import StoredWeight, concatenate

_Weights = dict[str, StoredWeight]
_Shards = dict[str, dict[int, list[StoredWeight]]]
"""By name and tensor rank: what each stage and expert rank that has the name holds."""

_SHARD = re.compile(r"mp_rank_(\d+)((?:_\d+){0,2})")
_MODEL = re.compile(r"model(\d*)")
_LAYER, _EXPERT = re.compile(r"(.*?\blayers\.)(\d+)"), re.compile(r"(.*?\blocal_experts\.)(\d+)")
_COLUMN_PARALLEL = re.compile(
    r"(linear_(qkv|fc1|q|kv|q_proj|q_up_proj|kv_up_proj)|eh_proj|word_embeddings|output_layer)\.(weight|bias)$"
)
_ROW_PARALLEL = re.compile(r"linear_(fc2|proj)\.weight$")
_REPLICATED = re.compile(r"norm\.(weight|bias)$|\.router\.|position_embeddings|linear_(fc2|proj)\.bias$")
_DOWN_PROJECTION = re.compile(r"linear_(q|kv)_down_proj\.weight$")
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


def has_shards(folder: Path) -> bool:
    return any(_SHARD.fullmatch(path.name) and path.is_dir() for path in folder.iterdir())


def read_shards(folder: Path) -> tuple[Checkpoint, set[Path]]:
    """`folder` holds `mp_rank_{tensor}[_{pipeline}][_{expert}]`, each optional part where its size exceeds 1.

    Also gives the files that were read.
    """
    chunks: dict[tuple[int, int], dict[tuple[int, int], _Weights]] = defaultdict(dict)
    found, files, sizes = Checkpoint(is_from_training=True), {}, [1, 1, 1]
    for match in filter(None, (_SHARD.fullmatch(path.name) for path in sorted(folder.iterdir()))):
        file = folder / match[0] / "model_optim_rng.pt"
        saved = Saved(file)
        content = items_of(saved.content)
        args = items_of(getattr(content.get("args"), "state", None))
        sizes = [args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert")]
        if args.get("num_experts") and args.get("expert_tensor_parallel_size") not in (None, sizes[0]):
            raise ValueError("its experts have a tensor-parallel size of their own. Save it as torch_dist")
        numbers = [int(number) for number in match[2].split("_")[1:]]
        has_pipeline = len(numbers) == 2 or (len(numbers) == 1 and sizes[2] == 1)
        stage, expert_rank = (numbers[0] if has_pipeline else 0), (numbers[-1] if len(numbers) > has_pipeline else 0)
        files[int(match[1]), stage, expert_rank] = file
        models = [model for key in content if (model := _MODEL.fullmatch(str(key)))]
        for model in models:
            entries = _with_core_names(saved.entries(content[model[0]]))
            named = _ungrouped(entries.weights, (args.get("num_experts") or 0) // sizes[2])
            chunks[int(model[1] or 0), stage][expert_rank, int(match[1])] = named
            found.add(replace(entries, weights={}))
        rest = {key: item for key, item in content.items() if not _MODEL.fullmatch(str(key))}
        beside = replace(saved.entries(rest), is_from_training=True)
        leave_out_training_state(beside)
        found.add_under(f"{match[0]}/", beside)
    if absent := next((ranks for ranks in product(*map(range, sizes)) if ranks not in files), None):
        raise ValueError("the shard of tensor rank {}, pipeline rank {} and expert rank {} is missing".format(*absent))
    shards = _renumbered(chunks)
    found.weights |= {name: _join(name, shards) for name in shards}
    return found, set(files.values())


def unstack(checkpoint: Checkpoint) -> Checkpoint:
    """The format `torch_dist` stacks the layers, and within them the experts, along new first axes."""
    weights = checkpoint.weights
    for stacked, single in (
        (r"\blayers\.(?!\d)", "layers.{}."),
        (r"\bexperts\.experts\.", "experts.local_experts.{}."),
    ):
        for name in list(filter(re.compile(stacked).search, weights)):
            weight = weights.pop(name)
            for index in range(weight.shape[0]):
                part = weight.narrow(0, index, 1).with_axes(range(1, len(weight.shape)) or [0])
                put(weights, re.sub(stacked, single.format(index), name, count=1), part)
    return _with_core_names(checkpoint)


def _with_core_names(checkpoint: Checkpoint) -> Checkpoint:
    for name in checkpoint.names():
        if "_extra_state" in name:
            checkpoint.leave_out(name, "TransformerEngine's state of each rank")
    renamed = Checkpoint()
    renamed.add(checkpoint, _core_name)
    return renamed


def _core_name(name: str) -> str:
    for old, new in _RENAMINGS.items():
        name = re.sub(rf"\b{old}\b", new, name)
    return name


def _ungrouped(named: _Weights, experts: int) -> _Weights:
    """`GroupedMLP` has the transposed weights of a rank's experts one after another in `weight1` and in `weight2`."""
    weights = {}
    for name, weight in named.items():
        module, _, last = name.rpartition(".")
        if not (module.endswith(".experts") and last in ("weight1", "weight2")):
            weights[name] = weight
            continue
        hidden = weight.shape[0 if last == "weight1" else 1]
        width = weight.size // hidden // experts if experts else 0
        shape = (experts, hidden, width) if last == "weight1" else (experts, width, hidden)
        stacked = weight.reshaped(shape) if math.prod(shape) == weight.size else None
        if stacked is None:
            raise ValueError(f"{name} cannot be divided among experts: it must be contiguous, with args.num_experts")
        for expert in range(experts):
            matrix = stacked.narrow(0, expert, 1).with_axes([2, 1])
            weights[f"{module}.local_experts.{expert}.linear_fc{last[-1]}.weight"] = matrix
    return weights


def _renumbered(chunks: dict[tuple[int, int], dict[tuple[int, int], _Weights]]) -> _Shards:
    """Each rank numbers its layers and experts from 0. Each list of layers, such as `mtp.layers`, counts for itself."""
    shards: _Shards = defaultdict(lambda: defaultdict(list))
    first_layers: Counter[str] = Counter()
    for _, ranks in sorted(chunks.items()):  # virtual stages take turns along the pipeline
        for (expert_rank, tensor_rank), named in sorted(ranks.items()):
            first_experts = Counter({prefix: expert_rank * count for prefix, count in _counts(_EXPERT, named).items()})
            for name, weight in named.items():
                whole_name = _shift(_LAYER, _shift(_EXPERT, name, first_experts), first_layers)
                shards[whole_name][tensor_rank].append(weight)
        first_layers += _counts(_LAYER, named)
    return shards


def _join(name: str, shards: _Shards) -> StoredWeight:
    versions = []
    for parts in zip(*shards[name].values(), strict=True):  # one for each expert rank or stage that holds the name
        if _ROW_PARALLEL.search(name):
            versions.append(concatenate(parts, 1))
        elif _is_gated(name, shards):  # each shard holds its part of the gate, then its part of the other half
            half = parts[0].shape[0] // 2
            versions.append(concatenate([part.narrow(0, start, half) for start in (0, half) for part in parts], 0))
        elif _is_cut_by_rows(name, parts, shards):
            versions.append(concatenate(parts, 0))
        else:
            versions += parts
    return replace(versions[0], replicas=tuple(versions[1:]))


def _is_gated(name: str, shards: _Shards) -> bool:
    second = re.sub(r"linear_fc1\.(weight|bias)$", "linear_fc2.weight", name)
    return second != name and second in shards and shards[name][0][0].shape[0] == 2 * shards[second][0][0].shape[1]


def _is_cut_by_rows(name: str, parts: tuple[StoredWeight, ...], shards: _Shards) -> bool:
    if _COLUMN_PARALLEL.search(name):
        return True
    if _REPLICATED.search(name):
        return False
    up_name = name.replace("_down_proj", "_up_proj")
    if (down := _DOWN_PROJECTION.search(name)) and up_name in shards:
        # Only TransformerEngine replicates these. A whole one has a row for each input of the up projection,
        # and that of keys and values also has those of the rotary part.
        rows, latent = parts[0].shape[0], shards[up_name][0][0].shape[1]
        return rows < latent if down[1] == "q" else rows <= latent
    # Of a module that Megatron Core lacks, shards that differ are slices, and equal ones are copies.
    return any(part.shape != parts[0].shape or not difference(part, parts[0]).is_zero for part in parts[1:])


def _counts(pattern: re.Pattern[str], named: _Weights) -> Counter[str]:
    """How many layers or experts there are under each prefix."""
    counts: Counter[str] = Counter()
    for match in filter(None, map(pattern.match, named)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    return counts


def _shift(pattern: re.Pattern[str], name: str, offsets: Counter[str]) -> str:
    return pattern.sub(lambda match: f"{match[1]}{int(match[2]) + offsets[match[1]]}", name, count=1)
