"""Tell the state of a training from the model that it trains."""

import re

from msprobe_core.checkpoint.contents import Checkpoint

MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")
OPTIMIZER = "optimizer state"
PROGRESS = "the progress or the settings of the training"

_OPTIMIZER = re.compile(r"(\w+_)?optim(i[sz]ers?)?(_\w+|\d+)?")
_RANDOM = re.compile(r"(\w+_)?(rng|random_states?)(_\w+)?")
_SLOTS = re.compile(  # MindSpore's optimizers put these before the name of a parameter
    r"moment[12s]?|(adam|lamb)_[mv]|vhat|accum(_update)?|stat|linear|mean_(grad|square)|(max_)?exp_avg\w*|prev|step_size"
    r"|ax_|accu_grads|fp32_params"
)
_COUNTER = re.compile(
    r"((global|best|val|valid|train|test|eval|last|cur|current|start|num|total|skipped|consumed|completed)_)*"
    r"(epochs?|steps?|iters?|iterations?|samples|updates|loss|losses|acc\d?|accuracy|score|metrics?|lr|learning_rate)"
    r"(_num|_count)?|momentum|beta[12]_power|scale_sense|loss_scale|\w+_iterator_step|num_floating_point_operations\w+"
)
_TRAINER = re.compile(
    r"(\w+_)?(args|scheduler|schedulers|scaler|sampler|dataloader)(_state|_state_dict)?"
    r"|callbacks|loops|history|rerun_state_machine\w*|content_metadata"
)
_FILE = re.compile(
    r"(\w*optim_states|distrib_optim|optim(izer)?|scheduler|scaler|sampler|training_args|rng_state|random_states"
    r"|extra_state|(latest_)?train_state)"
    r"(_\d+|_world_size\w+)?\.(pt|pth|bin|pkl)"
)


def is_training_file(file_name: str) -> bool:
    return bool(_FILE.fullmatch(file_name))


def is_counter(word: str) -> bool:
    return bool(_COUNTER.fullmatch(word))


def is_optimizer_state(name: str) -> bool:
    """A module may be called `optimizer` too: it is inside the model, or has a weight where an optimizer has states."""
    words = _outside_model(name)
    for place, word in enumerate(words):
        if _OPTIMIZER.fullmatch(word):
            is_parameter = name.rpartition(".")[2] in ("weight", "bias")
            return not is_parameter or any("state" in inner for inner in words[place + 1 :])
    return False


def leave_out_training_state(checkpoint: Checkpoint) -> None:
    """The names are those within one file."""
    optimizer_state = [name for name in checkpoint.names() if is_optimizer_state(name) or _is_slot(name, checkpoint)]
    for name in optimizer_state:
        checkpoint.leave_out(name, OPTIMIZER)
    checkpoint.is_from_training |= OPTIMIZER in checkpoint.left_out.values()
    for name in checkpoint.names():
        if _is_progress(name, checkpoint):
            checkpoint.leave_out(name, PROGRESS)


def _is_slot(name: str, checkpoint: Checkpoint) -> bool:
    """Such as `moment1.fc.weight` beside `fc.weight`. FTRL has the slot `linear`, always beside `accum`."""
    slot, _, parameter = name.partition(".")
    weights = checkpoint.weights
    if not (_SLOTS.fullmatch(slot) and name in weights and parameter in weights):
        return False
    return weights[name].shape == weights[parameter].shape and (slot != "linear" or f"accum.{parameter}" in weights)


def _is_progress(name: str, checkpoint: Checkpoint) -> bool:
    words = _outside_model(name)
    weight = checkpoint.weights.get(name)
    if weight is None:
        return any(is_counter(word) or _TRAINER.fullmatch(word) or _RANDOM.fullmatch(word) for word in words)
    if weight.dtype.kind in "iu" and any(map(_RANDOM.fullmatch, words)):
        return True
    is_score = weight.size == 1 and words[:1] == ["callbacks"]
    return checkpoint.is_from_training and (is_score or (weight.size == 1 and is_counter(name)))


def _outside_model(name: str) -> list[str]:
    """The words of a name up to the one that says that the rest is the model's."""
    words = re.split(r"[./]", name)
    return words[: next((place for place, word in enumerate(words) if word in MODEL_KEYS), len(words))]
