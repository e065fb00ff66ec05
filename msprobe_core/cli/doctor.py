"""List the plugins, frameworks and devices that are found, and what stands in msprobe's way."""

import argparse
import platform
from importlib import import_module, metadata
from importlib.util import find_spec

import msprobe_core
from msprobe_core.errors import MsprobeError
from msprobe_core.hookspecs import Backend
from msprobe_core.numerics import native
from msprobe_core.plugins import Plugins
from msprobe_core.workflow.device_check import check_device


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-d",
        "--device",
        nargs="?",
        const="auto",
        help="check recording and comparing on an accelerator instead, such as cuda, npu:1 or cpu (default: the first"
        " that is found); the exit status is 1 if a check fails",
    )


def run(args: argparse.Namespace) -> int:
    plugins = Plugins()
    print(f"msprobe {msprobe_core.__version__} on Python {platform.python_version()}, {platform.machine()}")
    if args.device is not None:
        return _check_device(plugins, args.device)
    frameworks = [f"{name}: {_probe(backend)}" for name, backend in plugins.backends().items()]
    sections = {
        "Tasks": [", ".join(plugins.collectors())],
        "Kernels": [native.describe_kernels()],
        "Frameworks": frameworks
        or ["none: install msprobe-torch or msprobe-mindspore to record; compare needs neither"],
        "Plugins": [f"{name} ({origin})" for name, origin in plugins.loaded.items()],
        "Problems": [f"the plugin {name} failed to load: {why}" for name, why in plugins.broken.items()] + _problems(),
    }
    for title, lines in sections.items():
        print(f"\n{title}", *(lines or ["none"]), sep="\n  ")
    return 0


def _check_device(plugins: Plugins, device: str) -> int:
    trials = {
        name: backend.device_trial(device)
        for name, backend in plugins.backends().items()
        if backend.device_trial is not None and find_spec(backend.package)
    }
    if not trials:
        raise MsprobeError("--device runs its checks in PyTorch. Install torch and msprobe-torch.")
    failed = False
    for framework, trial in trials.items():
        if device == "auto" and trial.device == "cpu":
            raise MsprobeError("No accelerator was found. To run the checks on the processor, give `--device cpu`.")
        print(f"\n{framework} on {trial.device} ({trial.description})")
        for status, claim, evidence in check_device(framework, trial):
            print(f"  {status:<8}{claim} ({evidence})", flush=True)
            failed |= status == "FAILED"
    return int(failed)


def _probe(backend: Backend) -> str:
    try:
        if backend.create is None:
            return f"{backend.package} {getattr(import_module(backend.package), '__version__', '')}".strip()
        hooks = backend.create()
        version = hooks.environment().get("version", "")
        return f"{backend.package} {version}, devices: {', '.join(hooks.devices())}"
    except Exception as error:  # a framework's import can fail in any way
        return f"not usable ({type(error).__name__}: {error})"


def _problems() -> list[str]:
    problems = [
        f"mindstudio-probe {peer.version} is installed here too, and both own the import name `msprobe`."
        " Run `pip uninstall mindstudio-probe`, then install msprobe-core again."
        for peer in metadata.distributions(name="mindstudio-probe")
    ]
    return problems if native.are_built() else [*problems, native.MISSING]
