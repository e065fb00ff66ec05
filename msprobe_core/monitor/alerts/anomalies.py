"""Anomalies: mindstudio-probe's `anomaly.json`, and their causal order."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text
from msprobe_core.monitor.output.appending import append

ANOMALY_FILE = "anomaly.json"

_TAG = re.compile(r"(?:\d+:)?(?P<name>.*?)(?::\d+)?/rank\d+/(?P<kind>\w+)", re.DOTALL)
_COMMUNICATION = re.compile(r"(pre|post)_\d+")
_FORWARD, _BACKWARD, _OPTIMIZER, _AFTERWARDS = range(4)
_PHASES = {
    **dict.fromkeys(("actv", "attention_hook", "moe_router_logit_hook"), _FORWARD),
    **dict.fromkeys(("actv_grad", "acc_grad", "pre_grad"), _BACKWARD),
    "replicas": _AFTERWARDS,
}


class Anomaly(msgspec.Struct, kw_only=True):
    rank: int
    step: int
    micro_step: int = 0
    pp_stage: int = 0
    vpp_stage: int = 0
    call_id: int = -1
    tag_name: str
    message: str = ""
    group_mates: list[int] | None = None

    @property
    def key(self) -> str:
        return f"{self.tag_name}_step_{self.step}_call_{self.call_id}"

    @property
    def name(self) -> str:
        """The module's input or output, the parameter, or the collective."""
        match = _TAG.fullmatch(self.tag_name)
        return match["name"] if match else self.tag_name

    @property
    def kind(self) -> str:
        return self.tag_name.rpartition("/")[2]


def is_communication(kind: str) -> bool:
    return bool(_COMMUNICATION.fullmatch(kind))


def as_json(anomalies: Iterable[Anomaly]) -> str:
    return json.dumps({anomaly.key: msgspec.structs.asdict(anomaly) for anomaly in anomalies}, indent=1)


def append_anomalies(path: Path, anomalies: Sequence[Anomaly]) -> None:
    """The file is valid JSON after every step, and is never read back."""
    append(path, as_json(anomalies)[2:-2].encode(), opening=b"{\n", joint=b",\n", ending=b"\n}")


def read_anomalies(path: Path) -> list[Anomaly]:
    text = read_text(path)
    candidates = [text]
    if "\n }" in text:  # a job that was killed while writing leaves part of an entry at the end
        candidates.append(text[: text.rfind("\n }")] + "}}")
    else:
        candidates.append("{}" if text.startswith("{\n") else "")
    for candidate in candidates:
        try:
            return list(msgspec.json.decode(candidate, type=dict[str, Anomaly]).values())
        except msgspec.DecodeError as error:
            problem = error
    raise MsprobeError(f"{path} is not a monitor's list of anomalies ({problem}). Move it out of the folder.")


def in_causal_order(anomalies: Iterable[Anomaly]) -> list[Anomaly]:
    """By step, micro-batch and phase; along the pipeline going forward, against it afterwards; then as collected."""
    keyed: list[tuple[tuple[Any, ...], Anomaly]] = []
    latest_first = sorted(anomalies, key=lambda anomaly: (anomaly.step, anomaly.rank, -anomaly.call_id))
    for _, of_one_rank in groupby(latest_first, lambda anomaly: (anomaly.step, anomaly.rank)):
        phase = _OPTIMIZER
        for anomaly in of_one_rank:
            if not is_communication(anomaly.kind):  # a collective takes the phase of the next anomaly
                phase = _PHASES.get(anomaly.kind, _OPTIMIZER)
            direction = 1 if phase == _FORWARD else -1
            stages = direction * anomaly.vpp_stage, direction * anomaly.pp_stage
            when = (phase == _AFTERWARDS, anomaly.micro_step, phase)
            keyed.append(((anomaly.step, *when, stages, anomaly.call_id, anomaly.rank), anomaly))
    return [anomaly for _, anomaly in sorted(keyed, key=lambda pair: pair[0])]
