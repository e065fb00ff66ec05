"""The public surface may grow, and may not change. To add to it: python -m tests.release.test_public_surface"""

import argparse
import inspect
from importlib import import_module
from pathlib import Path

from msprobe_core import cli

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = {
    "msprobe.core": "SingleSave SingleComparator",
    "msprobe.core.config_check": "ConfigChecker",
    "msprobe.core.monitor.csv2db": "csv2db CSV2DBConfig",
    "msprobe.core.monitor_v2.trainer": "TrainerMonitorV2",
    "msprobe.mindspore.common.utils": "MsprobeStep MsprobeInitStep seed_all",
    "msprobe.pytorch.common.utils": "seed_all",
    "msprobe.pytorch.common": "seed_all",
    "msprobe": "compare compare_models copy_weights Comparison DumpBuilder GradComparator MsprobeError __version__",
    "msprobe.pytorch": "PrecisionDebugger seed_all module_dump module_dump_end TrainerMon compare compare_distributed"
    " random_save AclGraphDumper",
    "msprobe.mindspore": "PrecisionDebugger seed_all module_dump module_dump_end TrainerMon MsprobeStep MsprobeInitStep"
    " save save_grad step",
    "msprobe.pytorch.compare.pt_diff_analyze": "pt_diff_analyze",
    "msprobe.pytorch.compile_accuracy_checker.precision_checker": "PrecisionChecker",
    "msprobe.pytorch.monitor.csv2tb": "csv2tensorboard_by_step",
    "msprobe_core.compare.comparators": "CallPair Objection",
    "msprobe_core.hookspecs": "hookimpl Backend msprobe_hook_managers msprobe_data_collectors msprobe_api_registries"
    " msprobe_comparators msprobe_alert_rules msprobe_metric_columns",
    "msprobe_core.record.backend": "Api Autograd Edge HookManager Observer Tensors PreHookedCall Update Weight"
    " WeightGroup",
    "msprobe_core.record.collectors": "Collector",
    "msprobe_core.record.debugger": "Debugger",
    "msprobe_core.record.experiments": "Compiler Experiments",
    "msprobe_core.record.patching": "patched",
    "msprobe_core.registry": "ApiRegistry",
    "msprobe_core.testing": "BackendConformance RunnerConformance",
    "msprobe_core.experiment.runner": "ModuleOutput Runner",
}


def arguments(name, function):
    """A line for each argument, so that a new one adds a line and changes none."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "*" if parameter.kind is parameter.KEYWORD_ONLY else place
        plain = isinstance(parameter.default, bool | int | float | str | None)
        yield f"{name}({position}: {parameter.name}{f'={parameter.default!r}' if plain else ''})"


def described(name, value):
    yield name
    if inspect.isfunction(value):
        yield from arguments(name, value)
    elif inspect.isclass(value):
        for owner in (one for one in value.__mro__ if one.__module__.startswith("msprobe")):
            for key, member in vars(owner).items():
                if key == "__init__" or not key.startswith(("_", "test_", "framework")):
                    yield from described(f"{name}.{key}", getattr(member, "_method", member))


def surface():
    for module, names in MODULES.items():
        for name in names.split():
            yield from described(f"{module}.{name}", getattr(import_module(module), name))
    for command, (module, _) in cli._COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"msprobe_core.cli.{module}").configure(parser)
        yield from (f"msprobe {command} {flag}" for flag in ["--help", *parser._option_string_actions])
    yield from (f"msprobe {command}" for command in cli._OLDER_NAMES)


def test_nothing_public_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(surface())) == []


def test_everything_public_is_pinned():
    assert sorted(set(surface()) - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    earlier = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
