"""The object behind the fixture `msprobe_golden`: it records a block, and stores or compares the run."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pytest

from msprobe_core.account import Doubt
from msprobe_core.compare.verdict import Verdict
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call, Dump, nonfinite_counts
from msprobe_core.errors import MsprobeError
from msprobe_core.golden_runs.archive import pack, unpack
from msprobe_core.golden_runs.names import SUFFIX, file_name, stored_file, stored_files
from msprobe_core.golden_runs.recording import recording
from msprobe_core.io.atomic import write_file
from msprobe_core.workflow import Comparison, carry_out
from msprobe_core.workflow.request import Request

_UPDATE = "pytest --msprobe-update"
_OF_RANDOM_VALUES = ("weight", "input_data", "random_numbers")  # rules


class GoldenRuns:
    """Those of one test."""

    def __init__(self, test: pytest.Item, temporary: pytest.TempPathFactory, events: dict[str, list[str]]) -> None:
        self._test, self._temporary, self._events = test, temporary, events
        self._updates = bool(test.config.getoption("msprobe_update"))
        self._entered: dict[Path, bool] = {}
        """For the file of each block that was asked for: whether the block has begun."""
        self._unnamed = 0
        self._is_recording = False

    def __call__(
        self,
        model: Any,
        *,
        name: str | None = None,
        max_error: float | None = None,
        exact: bool = False,
        level: str = "mix",
    ) -> AbstractContextManager[None]:
        """For `with`. The test fails unless the block's run is `identical` or `close` to the stored one.

        `model` is a module or a list of them. `name` tells the blocks of one test apart, which are otherwise numbered.
        `max_error` and `exact` are as for `msprobe.compare`. `level="L0"` records no ops, and stores less.
        """
        __tracebackhide__ = True
        if name is None:
            self._unnamed += 1
            name = "" if self._unnamed == 1 else str(self._unnamed)
        file = stored_file(self._test, str(name))
        if file in self._entered:
            _fail(f"Two blocks of this test have the name {name!r}. Give each its own.")
        self._entered[file] = False
        return self._block(file, model, level, max_error, exact)

    def finish(self, is_asked_for: bool) -> None:
        """After a test that has passed. It must not have passed by comparing less than it seems to."""
        __tracebackhide__ = True
        if not all(self._entered.values()):
            _fail("msprobe_golden(model) does nothing by itself. Write `with msprobe_golden(model):` around the run.")
        if is_asked_for and not self._entered:
            _fail("This test takes msprobe_golden and compares nothing. Write `with msprobe_golden(model):` in it.")
        for file in sorted(stored_files(self._test) - self._entered.keys()):
            if not self._updates:
                _fail(f"No block of this test was compared with {self._shown(file)}. `{_UPDATE}` deletes that file.")
            file.unlink()
            self._events["deleted"].append(str(file))

    @contextmanager
    def _block(self, file: Path, model: Any, level: str, max_error: float | None, exact: bool) -> Iterator[None]:
        __tracebackhide__ = True
        self._entered[file] = True
        if self._is_recording:
            _fail("One block of msprobe_golden is inside another. Give one block both models, as a list.")
        with tempfile.TemporaryDirectory(prefix="msprobe-") as folder:
            scratch = Path(folder)
            with ExitStack() as block:
                try:
                    recorded = block.enter_context(
                        recording(model, level, scratch / "target", self._test.config.rootpath)
                    )
                    request = Request(
                        target=recorded, golden=scratch / "golden", max_error=max_error, exact=exact, workers=1
                    )
                except MsprobeError as error:
                    _fail(str(error))
                self._is_recording = True
                block.callback(setattr, self, "_is_recording", False)
                yield
            if self._updates:
                self._store(file, pack(recorded), scratch)
            else:
                self._check(file, request)

    def _store(self, file: Path, packed: bytes, scratch: Path) -> None:
        __tracebackhide__ = True
        new, copy, old = scratch / "new", scratch / "copy", scratch / "old"
        unpack(packed, new)
        unpack(packed, copy)
        if not (trial := _compare(Request(target=new, golden=copy, workers=1))):
            reasons = "; ".join(doubt.message for doubt in trial.doubts) or trial.causes[0].message
            _fail(f"This run was not stored, since it cannot be checked: {reasons}. Run the model inside the block.")
        if _has_only_nan(read_dump(new / "dump.json")):
            _fail("This run was not stored, since an output of the model is all NaN. Check the inputs and the weights.")
        if not (file.is_file() and _is_same_run(packed, new, file.read_bytes(), old)):
            write_file(file, packed)
            self._events["stored"].append(str(file))

    def _check(self, file: Path, request: Request) -> None:
        __tracebackhide__ = True
        if not file.is_file():
            _fail(f"There is no golden run for this test. Run `{_UPDATE}`, and commit {self._shown(file)}.")
        try:
            unpack(file.read_bytes(), request.golden)
            read_dump(request.golden / "dump.json")
        except MsprobeError as error:
            _fail(f"Cannot use {self._shown(file)}: {str(error).rstrip('.')}. `{_UPDATE}` stores a new run.")
        result = _compare(request)
        if not result:
            result = _compare(replace(request, output=self._report_folder(file)))
            advice = f"The golden run is {self._shown(file)}. If the change is intended, run `{_UPDATE}`."
            if result.causes and result.causes[0].rule in _OF_RANDOM_VALUES:
                advice += " If weights, inputs or dropout are random, set the seed before they are made."
            _fail(f"{result}\n\n{advice}")
        if (tolerance := result.details.tolerance) and tolerance.was_needed:
            self._events[f"differs, but within max_error={tolerance.max_error:g}"].append(str(file))
        elif result.verdict == "close" and ("dtype" in result.details.environment or result.details.quantised):
            self._events["passed in another precision than it was stored in"].append(str(file))

    def _report_folder(self, file: Path) -> Path:
        config = self._test.config
        if not (output := config.getoption("msprobe_output")):
            return self._temporary.mktemp("msprobe")
        module = self._test.nodeid.partition("::")[0].removesuffix(".py").replace("/", ".")
        return config.invocation_params.dir / output / file_name(module) / file.name.removesuffix(SUFFIX)

    def _shown(self, file: Path) -> str:
        return str(file).removeprefix(f"{self._test.config.invocation_params.dir}/")


def _compare(request: Request) -> Comparison:
    return carry_out(replace(request, amend=partial(_require_same_passes, request)))


def _require_same_passes(request: Request, verdict: Verdict) -> Verdict:
    """`compare` allows for warm-up calls, and for inference against training. A test must repeat its stored run."""
    dumps = [read_dump(folder / "dump.json") for folder in (request.target, request.golden)]
    reasons = {doubt.reason for doubt in verdict.doubts}
    ours, theirs = (any(call.is_backward for call in dump.calls) for dump in dumps)
    if ours != theirs and "no_backward_pass" not in reasons:
        message = f"only {'this' if ours else 'the golden'} run has a backward pass, so the gradients are unchecked"
        verdict.doubts.append(Doubt("no_backward_pass", message))
    calls, golden_calls = (len(_model_calls(dump)) for dump in dumps)
    if calls > golden_calls and "unpaired_result" not in reasons:
        message = f"this run calls the model {calls} times and the golden run {golden_calls}, so a result is unchecked"
        verdict.doubts.append(Doubt("unpaired_result", message))
    return verdict


def _model_calls(dump: Dump) -> list[Call]:
    return [call for call in dump.calls if call.kind == "module" and call.parent is None and not call.is_backward]


def _has_only_nan(dump: Dump) -> bool:
    """Whether an output is NaN throughout. Any later model would agree with that."""
    outputs = (leaf for call in _model_calls(dump) for leaf in call.tensors("output"))
    return any(nonfinite_counts(leaf.tensor).get("nan") == leaf.size for leaf in outputs)


def _is_same_run(packed: bytes, unpacked: Path, stored: bytes, scratch: Path) -> bool:
    """Whether at most line numbers and versions have changed, which is no reason to touch a committed file."""
    if packed == stored:
        return True
    try:
        unpack(stored, scratch)
        verdict = _compare(Request(target=unpacked, golden=scratch, workers=1)).details
    except MsprobeError:
        return False
    has_same_calls = not (verdict.coverage.target_only or verdict.coverage.golden_only or verdict.notes)
    return verdict.verdict == "identical" and has_same_calls


def _fail(message: str) -> NoReturn:
    __tracebackhide__ = True
    raise pytest.fail.Exception(message, pytrace=False) from None
