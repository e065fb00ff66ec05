"""The task `tensor` with the keys of the online check."""

from __future__ import annotations

from typing import Any

from msprobe_core.check.online.settings import Link
from msprobe_core.record.collectors import Context
from msprobe_core.record.tasks import TensorOptions, TensorTask


class OnlineOptions(TensorOptions, kw_only=True):
    online_run_ut: bool = False
    online_run_ut_recompute: bool = False
    checker_timeout: float = 300
    # The fields of `Link`: a struct cannot have two bases with fields.
    host: str = ""
    port: int = -1
    tls_path: str = ""
    nfs_path: str = ""
    allow_plaintext: bool = False
    queue_mb: float = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.online_run_ut:
            self.link.validate_link("client")
            if not self.checker_timeout > 0:
                raise ValueError("checker_timeout must be a positive number of seconds")

    @property
    def link(self) -> Link:
        return Link(**{name: getattr(self, name) for name in Link.__struct_fields__})


class OnlineTensorTask(TensorTask):
    """Saves every tensor. With `online_run_ut` a sender is made in its place, so saving pays nothing for the choice."""

    Options = OnlineOptions

    def __new__(cls, context: Context) -> Any:
        if not getattr(context.config.options, "online_run_ut", False):
            return super().__new__(cls)
        from msprobe_core.check.online.sender import Sender

        return Sender(context)
