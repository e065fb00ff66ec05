"""Find the installed plugins and collect what they offer."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import pluggy

from msprobe_core import hookspecs
from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.registry import ApiRegistry

log = logging.getLogger("msprobe")

# Named like entry points, and not declared as such, so that the core also works from a bare checkout.
_BUILT_IN = {
    "builtin": "msprobe_core.builtin",
    "check": "msprobe_core.check.plugin",
    "monitor": "msprobe_core.monitor.plugin",
}


class Plugins:
    """The built-in features, the installed plugins and any `extra` ones. A broken plugin is named and skipped."""

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self.loaded: dict[str, str] = dict.fromkeys(_BUILT_IN, "msprobe-core")
        """The distribution of each plugin, by plugin name."""
        self.broken: dict[str, str] = {}
        """Why a plugin was skipped, by plugin name."""
        self.lost_comparators: list[str] = []
        """The skipped plugins that offer comparators. A comparison without those gives no all-clear."""
        self._manager = pluggy.PluginManager("msprobe")
        self._manager.add_hookspecs(hookspecs)
        for name, module in _BUILT_IN.items():
            self._manager.register(import_module(module), name)
        for entry in entry_points(group="msprobe"):
            if entry.name in self.loaded:
                continue
            try:
                self._manager.register(entry.load(), entry.name)
                self._manager.check_pending()
                self.loaded[entry.name] = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
            except Exception as error:
                self._skip(entry.name, error)
        for plugin in extra:
            self._manager.register(plugin)

    def backends(self) -> dict[str, hookspecs.Backend]:
        return {backend.framework: backend for backend in self.offers("msprobe_hook_managers")}

    def hook_manager(self, framework: str) -> Any:
        """A new hook manager for `framework`. This imports the framework."""
        return self._create(framework, "create", "record live modules")

    def monitor_access(self, framework: str) -> Any:
        """A new `monitor.access.Framework`. This imports the framework."""
        return self._create(framework, "monitor", "monitor training")

    def collectors(self) -> dict[str, type[Any]]:
        return dict(self.offers("msprobe_data_collectors"))

    def api_registries(self, framework: str) -> list[ApiRegistry]:
        return [registry for registry in self.offers("msprobe_api_registries") if framework in registry.frameworks]

    def comparators(self) -> list[Any]:
        return list(self.offers("msprobe_comparators"))

    def metric_columns(self) -> dict[str, Callable[..., Any]]:
        return dict(self.offers("msprobe_metric_columns"))

    def alert_rules(self) -> dict[str, Callable[..., Any]]:
        return dict(self.offers("msprobe_alert_rules"))

    def offers(self, hook: str) -> Iterator[Any]:
        """All that the plugins hand over through `hook`, built-ins first; a mapping gives its items."""
        # One plugin at a time, so that a failure has a name and costs only that plugin.
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                offer = implementation.function() or ()
                yield from list(offer.items() if isinstance(offer, Mapping) else offer)
            except Exception as error:
                self._skip(implementation.plugin_name, error)

    def _create(self, framework: str, part: str, task: str) -> Any:
        backends = self.backends()
        if framework not in backends:
            raise MsprobeError(
                f"No backend for {framework!r} is installed.{did_you_mean(framework, backends)}"
                " Run `msprobe doctor` to see the installed ones."
            )
        if (create := getattr(backends[framework], part)) is None:
            raise MsprobeError(f"The {framework} backend cannot {task}. Use `msprobe run` or `compare_models`.")
        return create()

    def _skip(self, name: str, error: Exception) -> None:
        if self._manager.has_plugin(name):
            if hasattr(self._manager.get_plugin(name), "msprobe_comparators"):
                self.lost_comparators.append(name)
            self._manager.unregister(name=name)
        self.loaded.pop(name, None)
        self.broken[name] = f"{type(error).__name__}: {error}"
        log.warning("msprobe: skipping the plugin %r, which failed to load (%s).", name, self.broken[name])
