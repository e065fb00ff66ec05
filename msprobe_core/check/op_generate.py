"""`op_generate`: the script that a failure gets, for any call and for all of its outputs or gradients."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.check.offline import checkable_cases
from msprobe_core.check.plan import CheckPlan
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.names import file_name
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Node, Record, Tensor, map_values
from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.atomic import write_file
from msprobe_core.io.documents import read_document


class GenerationSettings(msgspec.Struct):
    dump_json_path: str = ""
    api_name: str = ""
    extract_api_path: str = ""
    propagation: Literal["forward", "backward"] = "forward"
    data_mode: Literal["random_data", "real_data"] = "random_data"
    random_seed: Annotated[int, msgspec.Meta(ge=0)] = 1234
    iter_times: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1


def generate_script(settings: GenerationSettings, output: Path) -> Path:
    case, phase = _find_case(settings), settings.propagation
    if phase == "backward" and not case.backward:
        raise MsprobeError(f"{case.name} has no backward record. Use `forward`, or record the backward pass too.")
    if settings.data_mode == "real_data" and not case.has_inputs:
        raise MsprobeError(f"The inputs of {case.name} were not saved. Use `random_data`, or the task `tensor`.")
    records = [case.forward, *case.backward[: phase == "backward"]]
    forward, *backward = records if settings.data_mode == "real_data" else map(_without_files, records)
    case = replace(case, forward=forward, backward=backward, seed=settings.random_seed, script_for=phase)
    script = output / file_name(f"{case.name}.{phase}", ".py")
    with (
        tempfile.TemporaryDirectory() as scratch,
        WorkerPool(CheckPlan(replay=True, repeats=settings.iter_times)) as pool,
    ):
        made = Path(scratch, "script")
        verdict = pool.check(case, made)
        if not (made / "reproduce.py").exists():
            reason = verdict.message or "its results cannot be compared element by element"
            raise MsprobeError(f"No script can be written for {case.name}: {reason}.")
        write_file(script.with_suffix(".npz"), (made / "tensors.npz").read_bytes())
        write_file(script, (made / "reproduce.py").read_bytes())
    return script


def _find_case(settings: GenerationSettings) -> RecordedCall:
    """From the dump, or else from the file to which an earlier run extracted it."""
    extract = Path(settings.extract_api_path)
    if not settings.dump_json_path:
        if not settings.extract_api_path:
            raise MsprobeError("Give `dump_json_path` and `api_name`, or the `extract_api_path` of an earlier run.")
        return _read_extract(extract, "Give `dump_json_path`.")
    cases = {case.name: case for case in checkable_cases(read_dump(find_dumps(Path(settings.dump_json_path))[0].path))}
    name = settings.api_name.strip().removesuffix(".forward").removesuffix(".backward")
    if name not in cases:
        hint = did_you_mean(name, cases) or f" Give a name such as {next(iter(cases))!r}."
        raise MsprobeError(f"{settings.dump_json_path} has no call {name!r}.{hint}")
    if settings.extract_api_path:
        if extract.is_file() and extract.stat().st_size:
            _read_extract(extract, "Give another `extract_api_path`, so that this file is kept.")
        write_file(extract, json.dumps(cases[name].to_json(), indent=1))
    return cases[name]


def _read_extract(path: Path, advice: str) -> RecordedCall:
    fields = read_document(path)
    try:
        return RecordedCall.from_json(msgspec.convert(fields, dict[str, object]))
    except (ValueError, TypeError, KeyError, msgspec.ValidationError):
        raise MsprobeError(f"{path} was not written by msprobe's op_generate. {advice}") from None


def _without_files(record: Record) -> Record:
    def strip(node: Node) -> Node:
        return map_values(
            node, lambda _, at: msgspec.structs.replace(at, data_name="") if isinstance(at, Tensor) else at
        )

    sections = {key: strip(getattr(record, key)) for key in ("input_args", "input_kwargs", "input", "output")}
    return msgspec.structs.replace(record, **sections)
