"""The import path of `ApiRegistry` that plugins use."""

from msprobe_core.ops.registry import ApiRegistry

__all__ = ["ApiRegistry"]
