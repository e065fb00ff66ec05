"""The conformance suite for the authors of backends. It needs pytest; docs/backends.md shows its use."""

import pytest

pytest.register_assert_rewrite("msprobe_core.testing.conformance", "msprobe_core.testing.runner_conformance")

from msprobe_core.testing.conformance import BackendConformance  # noqa: E402
from msprobe_core.testing.runner_conformance import RunnerConformance  # noqa: E402

__all__ = ["BackendConformance", "RunnerConformance"]
