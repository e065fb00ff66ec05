"""The settings that cannot change a run's numbers. Each is known by its whole name, not by a word in it."""

import re
from typing import Any

from msprobe_core.config_check.directives import SCHEDULERS
from msprobe_core.config_check.settings import split_key
from msprobe_core.config_check.values import meaning

_TRACKERS = "wandb|tensorboard|swanlab|mlflow|comet"
_NAMES = re.compile(
    "|".join(
        (
            r"(log|logging|print|save|save_checkpoint|checkpoint|checkpointing|ckpt)_(interval|freq|frequency|steps)",
            r"(log|logs|logging|save|output|out|cache)_(dir|path|file|folder)",
            r"(log|logging|logger)_(level|strategy|format|every_n_steps)|steps_per_print|log_val_generations",
            r"save|save_(total_limit|strategy)|max_(\w+_)?ckpt_to_keep",
            r"default_(local|hdfs)_dir|(project|experiment|exp|run)_name",
            rf"({_TRACKERS})_\w+",
            r"profile_(step_start|step_end|level|save_path)",
            r"master_(addr|port)|main_process_(ip|port)|(node|machine)_rank|node_ip_address|rdzv_(id|endpoint|backend|conf)",
            r"(nccl|hccl|gloo)_(debug|socket_ifname|connect_timeout|exec_timeout)|hydra_full_error|pythonunbuffered",
            r"ascend_(global_log_level|slog_print_to_stdout)|ray_wait_register_center_timeout",
            r"(hf|hub|hf_hub|hugging_face_hub)_token",
            r"(\w+_)?(password|passwd|api_key|access_key(_id)?|client_secret|(access|auth|api|session)_token)",
        )
    )
)
_SWITCHES = re.compile(
    rf"(use_|enable_)?({_TRACKERS})|profile|profile_(with_\w+|record_shapes)|use_pytorch_profiler|wall_clock_breakdown"
    r"|log_(throughput|progress|params_norm|num_zeros_in_grad|\w+_to_tensorboard)|logging_first_step|disable_tqdm"
    r"|save_(only_model|safetensors)|no_save_(optim|rng)"
)
_LISTS = re.compile(rf"logger|report_to|profile_(ranks|steps?)|({_TRACKERS})_tags")
_SECTIONS = re.compile(rf"{_TRACKERS}|(global_|flops_|npu_)?profiler|npu_profile")
_OF_A_JOB = re.compile(
    r"job_name|output|error|oo|eo|join|open_mode|time|walltime|h_rt|account|mail_(type|user)|comment"
)
_DEVICES = re.compile(r"(cuda|ascend_rt)_visible_devices")


def can_change_numbers(key: str, *values: Any) -> bool:
    """`values` are those of the sides that set it."""
    scope, (*sections, name) = split_key(key.removesuffix(" (earlier)").replace("/", "."))
    if scope.rpartition(": ")[2] in SCHEDULERS and _OF_A_JOB.fullmatch(name):
        return False
    meanings = [meaning(value) for value in values]
    if _DEVICES.fullmatch(name):  # which devices does not matter, but how many does
        return len({len(value) if isinstance(value, tuple) else 1 for value in meanings}) > 1
    if _LISTS.fullmatch(name) or any(map(_SECTIONS.fullmatch, sections)):
        return False
    # On a command line, more than such a setting takes is a positional argument that follows it.
    if _SWITCHES.fullmatch(name):
        return any(value not in (True, False, None) for value in meanings)
    with_section = "_".join([*sections[-1:], name])  # `logging.level` is `logging_level`
    if not (_NAMES.fullmatch(name) or _NAMES.fullmatch(with_section)):
        return True
    if key.endswith(" (earlier)"):
        values = tuple(value for earlier in values for value in (earlier if isinstance(earlier, list) else [earlier]))
    following = [meaning(value[1:] if isinstance(value, list) else []) for value in values]
    return len(set(following)) > 1 or (len(following) == 1 and following != [()])
