"""The monitor's configuration: mindstudio-probe's JSON file, or the same keys in YAML."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.atomic import replacing
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings
from msprobe_core.io.text import read_text

log = logging.getLogger("msprobe")

OPS = ("min", "max", "mean", "norm", "zeros", "nans", "id")
FEATURES = ("linear_hook", "attention_hook", "moe_router_weight_hook", "moe_router_logit_hook")
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Check = Literal["finite", "gradients", "updates", "ties", "replicas"]


class RuleChoice(msgspec.Struct):
    rule_name: str
    args: dict[str, Any] = {}


class AlertOptions(msgspec.Struct):
    rules: list[RuleChoice] = []
    dump: bool = False


class CommunicationOptions(msgspec.Struct):
    enable: bool = False
    cc_codeline: list[str] = []
    cc_pre_hook: bool = False
    cc_log_only: bool = False


class MonitorConfig(msgspec.Struct, kw_only=True):
    targets: dict[str, Any] | list[str] | str = {}
    ops: list[str] = []
    format: Literal["csv", "tensorboard", "api"] = "csv"
    ndigits: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-8
    module_ranks: list[Count] = []
    start_step: Count = 0
    step_interval: Positive = 1
    collect_times: Count = 10**8
    step_count_per_record: Positive = 1
    xy_distribution: bool = False
    all_xy: bool = False
    forward_only: bool = False
    backward_only: bool = False
    wg_distribution: bool = False
    monitor_mbs_grad: bool = False
    mv_distribution: bool = False
    param_distribution: bool = False
    mg_direction: bool = False
    ur_distribution: bool = False
    cc_distribution: CommunicationOptions = msgspec.field(default_factory=CommunicationOptions)
    print_struct: bool = False
    squash_name: bool = False
    stack_info: bool = False
    append_output: list[str] = []
    alert: AlertOptions = msgspec.field(default_factory=AlertOptions)
    checks: list[Check] = msgspec.field(default_factory=lambda: list(get_args(Check)))
    dynamic_on: bool = False
    recording_l2_features: bool = False
    l2_targets: dict[str, list[str]] = {}
    sa_order: str = "s,b,h,d"

    def __post_init__(self) -> None:
        if self.forward_only and self.backward_only:
            raise ValueError("`forward_only` and `backward_only` exclude each other. Remove one")
        if len(self.append_output) not in (0, 2):
            raise ValueError('`append_output` takes two times, such as ["Dec03_21-34-40", "Dec03_21-34-41"]')
        self.sa_order = self.sa_order.replace(" ", "").lower()
        if self.sa_order not in ("s,b,h,d", "b,s,h,d"):
            raise ValueError(f"`sa_order` is 's,b,h,d' or 'b,s,h,d', not {self.sa_order!r}")
        self.l2_targets = {hook.lower(): names for hook, names in self.l2_targets.items()}
        for hook in self.l2_targets.keys() - FEATURES:
            raise ValueError(f"`l2_targets` has no hook {hook!r}. The hooks are {', '.join(FEATURES)}")
        self.targets = [self.targets] if isinstance(self.targets, str) else list(self.targets)
        self.ops = known_ops(self.ops)


def known_ops(written: list[str]) -> list[str]:
    """The ops in their order, without the unknown ones; `norm` if that leaves none."""
    ops = dict.fromkeys(op.strip().lower() for op in written)
    for op in ops:
        if op not in (*OPS, "shape", "dtype"):
            hint = did_you_mean(op, OPS) or f" The ops are {', '.join(OPS)}."
            log.warning("msprobe: leaving out the unknown op %r.%s", op, hint)
    return [op for op in ops if op in OPS] or ["norm"]


class ConfigFile:
    """A configuration that may be edited while the job runs."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise MsprobeError(f"TrainerMon needs the path of a configuration file, not {type(path).__name__}.")
        self.path = Path(path).expanduser().absolute()
        self._last_version: tuple[int, int] | None = None

    def read(self) -> MonitorConfig:
        return parse_settings(read_document(self.path), MonitorConfig, str(self.path))

    def changed(self) -> bool:
        """Whether the file differs from when this was last asked. True the first time."""
        before, self._last_version = self._last_version, self._version()
        return before != self._last_version

    def switch_off(self) -> None:
        """Set `dynamic_on` to false, keeping the rest as it was written. A newer edit is left alone."""
        if self._version() == self._last_version:
            text = re.sub(r"""(?i)(dynamic_on["']?\s*:\s*["']?)(true|yes|on|1)""", r"\1false", read_text(self.path))
            with replacing(self.path.resolve()) as partial:
                partial.write_text(text, encoding="utf-8")
                partial.chmod(self.path.stat().st_mode)

    def _version(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size
