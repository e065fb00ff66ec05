"""Record the cases as `msprobe run --no-dropout` does, in this process."""

import re
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import msprobe
from benchmarks.flax_ports.cases import Case
from msprobe_core.plugins import Plugins
from msprobe_core.record.automatic.program import AutomaticRun
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.config import load_config
from msprobe_core.record.tasks import StatisticsTask

PROGRAMS = Path(__file__).with_name("programs")


def original_of(program):
    return f"torch_{program.partition('_')[2]}"


def recording(folder, framework="jax", level="mix", dropout=False, **more):
    options = {"dump_path": folder, "level": level, **more}
    config = load_config(None, options, {"statistics": StatisticsTask.Options})
    folder.parent.mkdir(parents=True, exist_ok=True)
    (scratch := folder.with_suffix(".scratch")).mkdir(exist_ok=True)
    return AutomaticRun(RunSettings([framework], options, config, scratch, dropout=dropout), Plugins())


class Bench:
    def __init__(self, folder, level="mix"):
        self.folder, self.level = folder, level
        self._weights, self._dumps = {}, {}

    def load(self, case):
        text = (PROGRAMS / f"{case.program}.py").read_text()
        for old, new in zip(case.edits[::2], case.edits[1::2], strict=True):
            assert text.count(old) == 1, f"{case.program} has {text.count(old)} of {old!r}"
            text = text.replace(old, new)
        path = self.folder / f"{case.program}_{len(list(self.folder.glob('*.py')))}.py"
        path.write_text(text)
        spec = spec_from_file_location(path.stem, path)
        program = sys.modules[path.stem] = module_from_spec(spec)
        spec.loader.exec_module(program)
        return program

    def weights(self, case):
        """The original's. A faulty program takes those that its healthy form was given."""
        healthy = Case(case.program, case.edits if case.module is None else ())
        if healthy not in self._weights:
            port, original = self.load(healthy), self.load(Case(original_of(case.program)))
            if not hasattr(port, "weights_of"):
                return None
            model = port.build()
            msprobe.copy_weights(model, original.build(), original.INPUTS, call=(getattr(port, "call", None), None))
            self._weights[healthy] = port.weights_of(model)
        return self._weights[healthy]

    def record(self, case):
        if case not in self._dumps:
            folder = self._dumps[case] = self.folder / f"dump{len(self._dumps)}"
            is_original = case.program.startswith("torch")
            weights = () if is_original else (self.weights(case),)
            with recording(folder, "pytorch" if is_original else "jax", self.level):
                program = self.load(case)
                program.train(program.build(*weights))
        return self._dumps[case]

    def compare(self, case):
        golden = self.record(Case(case.golden or original_of(case.program)))
        return msprobe.compare(self.record(case._replace(golden="")), golden, workers=1)


def outcome(case, result):
    if case.module is None:
        return "clear" if result else "FALSE ALARM"
    if not result.causes:
        return "FALSE ALL-CLEAR" if result else "MISSED"
    cause = result.causes[0]
    is_named = re.fullmatch(case.module, cause.module) and re.fullmatch(case.phase, cause.phase)
    return "named first" if is_named and re.search(case.reason, cause.message) else "MISSED"
