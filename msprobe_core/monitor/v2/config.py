"""The keys of `TrainerMonitorV2`."""

from typing import Literal, get_args

import msgspec

from msprobe_core.monitor.config import Count, Positive

Op = Literal["min", "max", "mean", "norm", "nans"]
ALL_OPS: list[Op] = ["min", "max", "mean", "norm", "nans"]
FrameworkName = Literal["pytorch", "pt", "torch", "mindspore", "ms"]
FRAMEWORKS: tuple[str, ...] = get_args(FrameworkName)


class Options(msgspec.Struct, kw_only=True):
    """Those of any one monitor. Each reads its own."""

    enabled: bool | None = None
    ops: list[Op] = []
    eps: float = 1e-8
    targets: list[str] = []
    monitor_mbs_grad: bool = False
    grad_acc_steps: Positive | None = None
    micro_batch_number: Positive | None = None
    mv_distribution: bool = True
    param_distribution: bool = True
    cc_codeline: list[str] = []
    cc_pre_hook: bool = False
    cc_log_only: bool = False


class Monitors(msgspec.Struct):
    module: Options | None = None
    weight_grad: Options | None = None
    optimizer: Options | None = None
    param: Options | None = None
    cc: Options | None = None

    def enabled(self) -> dict[str, Options]:
        given = {name: options for name, options in msgspec.structs.asdict(self).items() if options}
        return {
            name: section
            for name, section in given.items()
            if (name == "module" if section.enabled is None else section.enabled)
        }


class V2Config(msgspec.Struct, kw_only=True):
    framework: FrameworkName = "pytorch"
    output_dir: str = "./"
    rank: list[Count] = []
    start_step: Count = 0
    stop_step: Count = 10**12
    step_interval: Positive = 1
    collect_times: Count = 10**12
    step_count_per_record: Positive = 1
    format: Literal["csv"] = "csv"
    async_write: bool = False
    patch_optimizer_step: bool = True
    monitors: Monitors = msgspec.field(default_factory=Monitors)
