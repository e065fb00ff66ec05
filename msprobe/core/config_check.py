"""Where mindstudio-probe keeps `ConfigChecker`."""

from msprobe_core.config_check.checker import ConfigChecker

__all__ = ["ConfigChecker"]
