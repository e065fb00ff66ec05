"""List the plugins, frameworks and devices that are found, and what stands in msprobe's way."""

import argparse
import platform
from importlib import metadata

import msprobe_core
from msprobe_core.hookspecs import Backend
from msprobe_core.numerics.summary import NATIVE_KINDS
from msprobe_core.plugins import Plugins


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(args: argparse.Namespace) -> int:
    plugins = Plugins()
    frameworks = [f"{name}: {_probe(backend)}" for name, backend in plugins.backends().items()]
    sections = {
        "Tasks": [", ".join(plugins.collectors())],
        "Frameworks": frameworks
        or ["none: install msprobe-torch or msprobe-mindspore to record; compare needs neither"],
        "Plugins": [f"{name} ({origin})" for name, origin in plugins.loaded.items()],
        "Problems": [f"the plugin {name} failed to load: {why}" for name, why in plugins.broken.items()] + _problems(),
    }
    print(f"msprobe {msprobe_core.__version__} on Python {platform.python_version()}, {platform.machine()}")
    for title, lines in sections.items():
        print(f"\n{title}", *(lines or ["none"]), sep="\n  ")
    return 0


def _probe(backend: Backend) -> str:
    try:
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
    if not NATIVE_KINDS:
        problems.append("the native kernel was not built, so recording is slower. Install again with a C compiler.")
    return problems
