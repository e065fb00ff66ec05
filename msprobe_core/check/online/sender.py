"""The job's end of an online check: each API call goes to the checker instead of the disk."""

import logging
from collections import Counter
from typing import Any

from msprobe_core.check.calls.serialisation import Packed
from msprobe_core.check.online.folder import FolderTransport
from msprobe_core.check.online.messages import Message
from msprobe_core.check.online.outbox import Outbox, Transport
from msprobe_core.check.online.settings import Link
from msprobe_core.check.output.result_files import timestamp
from msprobe_core.dump.entries import Entry
from msprobe_core.errors import MsprobeError
from msprobe_core.ops.names import is_collective
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.record.collectors import Context, LiveRecord
from msprobe_core.record.tasks import StatisticsTask

log = logging.getLogger("msprobe")

_RECOMPUTED = "recomputed calls, nor their gradients: set `online_run_ut_recompute` to check them"
_REPEATED = "gradients of calls that were not sent, or that a second backward pass went through"


def open_transport(link: Link, rank: int) -> Transport:
    if link.nfs_path:
        return FolderTransport(link, rank)
    from msprobe_core.check.online.rpc import RpcTransport

    return RpcTransport(link, rank)


class Sender(StatisticsTask):
    """The dump keeps the statistics."""

    wants_extra_frames = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.config.level not in ("L1", "mix"):
            raise MsprobeError(f"`online_run_ut` checks API calls, and level {context.config.level} has none. Use L1.")
        link = self.options.link
        self._run = timestamp()
        self._outbox = Outbox(
            open_transport(link, context.rank), self._run, link.queue_bytes, self.options.checker_timeout
        )
        self._autograd = context.hooks.autograd if self.options.wants("backward", "forward") else None
        self._awaiting: set[str] = set()
        """The forward records that were sent in this step and may get a gradient."""
        self._withheld: set[str] = set()
        self._unsent: Counter[str] = Counter()

    def saves(self, record: LiveRecord) -> bool:
        return False

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        if self._awaiting:
            self._outbox.put(Packed(Message("step", self._run), {}))
        self._awaiting.clear()
        self._withheld.clear()

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Entry:
        entry = super().tensor(record, tensor, row, produced)
        if record.api is None or self._reason_to_withhold(record):
            return entry
        if is_collective(record.api.prefix) or Trait.ALLOCATING in traits_of(record.api.name):
            return entry  # the checker skips it, and needs no values for that
        is_result = "forward" not in record.body and row.startswith(f"{record.name}.output")
        if is_result and self._autograd is not None and self._autograd.mark() and self._autograd.edges(tensor):
            self._awaiting.add(record.name)
        return self.hold(record, tensor, row, entry)

    def keep(self, record: LiveRecord) -> bool:
        if record.api is None:
            return True
        forward = record.body.get("forward")
        if reason := self._reason_to_withhold(record):
            self._withheld.add(record.name)
            self._unsent[reason] += forward not in self._withheld
            return True
        self.context.values.resolve()  # the origins tell the checker which arguments are one tensor
        self._awaiting.discard(forward or "")
        name, hooks = forward or record.name, self.context.hooks
        message = Message("backward" if forward else "forward", self._run, self.step, name, record.body)
        message.awaits_backward = name in self._awaiting
        message.framework, message.environment = hooks.framework, hooks.environment()
        for row, entry, _ in record.held:
            entry["data_name"] = row
        packed = Packed(message, {row: array for row, _, array in record.held})
        for _, entry, _ in record.held:
            del entry["data_name"]  # the dump has no such file
        self._outbox.put(packed)
        self.finished = self._outbox.abandoned
        return True

    def close(self) -> None:
        self._outbox.put(Packed(Message("end", self._run, framework=self.context.hooks.framework), {}))
        self._outbox.close()
        for reason, count in (+self._unsent).items():
            log.warning("msprobe: the checker was not sent %d %s.", count, reason)

    def _reason_to_withhold(self, record: LiveRecord) -> str:
        if "forward" in record.body:
            return "" if record.body["forward"] in self._awaiting else _REPEATED
        return _RECOMPUTED if record.body.get("is_recompute") and not self.options.online_run_ut_recompute else ""
