"""The conformance suite for the authors of backends. It needs pytest; docs/backends.md shows its use."""

import pytest

pytest.register_assert_rewrite("msprobe_core.testing.conformance")

from msprobe_core.testing.conformance import BackendConformance  # noqa: E402

__all__ = ["BackendConformance"]
