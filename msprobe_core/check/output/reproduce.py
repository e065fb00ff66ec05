"""For a failed call: a script with its inputs that shows the failure without msprobe."""

import math
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from msprobe_core.check.calls.arguments import Device, DType, TensorSlot, decode, is_cast
from msprobe_core.check.calls.cases import RecordedCall, Unjudgeable, dtype_of
from msprobe_core.check.calls.generated_inputs import inputs_for
from msprobe_core.check.criteria.verdicts import CallVerdict
from msprobe_core.dump.tensors.store import for_npy
from msprobe_core.io.atomic import replacing
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.names import kernel_name
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.plugins import Plugins

_TENSORS = "tensors.npz"


def save_evidence(folder: Path, inputs: Mapping[str, Array], incoming: Mapping[int, Array], **results: Array) -> None:
    arrays = {**inputs, **{f"incoming.{index}": array for index, array in incoming.items()}, **results}
    plain: Any = {name: for_npy(array) for name, array in arrays.items()}
    folder.mkdir(exist_ok=True)
    np.savez(folder / _TENSORS, **plain)


class Scripts:
    def __init__(self, imports: list[str], repeats: int = 1) -> None:
        self._imports, self._repeats = imports, repeats

    @cached_property
    def _plugins(self) -> Plugins:
        return Plugins()

    def write(self, folder: Path, case: RecordedCall, verdict: CallVerdict, evidence: Path) -> None:
        """Make `folder`, with the tensors that the judge left in `evidence` and the script."""
        try:
            if not verdict.findings:  # the call never returned
                save_evidence(evidence, inputs_for(case, decode(case)), {})
            if (script := self._render(case, verdict)) is not None:
                (evidence / "reproduce.py").write_text(script, encoding="utf-8")
        except Unjudgeable:
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        with replacing(folder) as partial:
            shutil.move(evidence, partial)

    def _render(self, case: RecordedCall, verdict: CallVerdict) -> str | None:
        import jinja2

        templates = [item.script for item in self._plugins.api_registries(case.framework) if item.script]
        findings = [finding for finding in verdict.findings if finding.status == "error"][:1]
        problem = f"{case.name}: {findings[0].message if findings else verdict.message}"
        if case.script_for:
            findings = [item for item in verdict.findings if item.phase == case.script_for and item.status != "SKIP"]
        prefix, op = ("Tensor", "to") if is_cast(case) else (case.prefix, case.bare_op)
        # Only names and numbers go into the script as code; all other text goes in through `repr`.
        if not templates or not (prefix.isidentifier() and op.isidentifier()):
            return None
        findings = [item for item in findings if item.excess is not None and not item.gradient_of.startswith("node")]
        if verdict.findings and not findings:
            return None  # no finding is of an element that a script could test
        arguments = decode(case)
        dtypes = {path: dtype_of(entry) for path, entry in arguments.entries.items()}
        result = next((item.dtype for item in verdict.findings if item.phase == "forward"), "")
        is_autocast_op = Trait.SINGLE_SUM in traits_of(kernel_name(op)) or "attention" in op
        if is_autocast_op and "float" in result and "dtype" not in arguments.kwargs:
            dtypes = {path: result if "float" in dtype else dtype for path, dtype in dtypes.items()}
        loader = jinja2.FileSystemLoader([templates[-1].parent, Path(__file__).parent])
        environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
        environment.filters["python"] = _spell
        return environment.get_template(templates[-1].name).render(
            framework=case.framework,
            prefix=prefix,
            op=op,
            defaults=case.forward.defaults,
            problem="" if case.script_for else problem,
            device=str(case.environment.get("device") or "cpu"),
            imports=self._imports,
            dtypes=dtypes,
            args=arguments.args,
            kwargs=arguments.kwargs,
            findings=findings,
            repeats=self._repeats,
            is_single=not case.script_for,
        )


def _spell(value: Any) -> str:
    """An argument as Python source."""
    if isinstance(value, TensorSlot):
        return f"inputs[{value.path!r}]"
    if isinstance(value, DType):
        return f"dtype({value.name!r})"
    if isinstance(value, Device):
        return "DEVICE"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        items = ", ".join(map(_spell, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
