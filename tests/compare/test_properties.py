"""The first seeds of `python -m benchmarks.properties`: one for each pair of precisions."""

import pytest

from benchmarks.properties.checks import PROPERTIES
from benchmarks.properties.scenario import PRECISIONS, Scenario


@pytest.fixture(scope="module", params=range(len(PRECISIONS)), ids="seed{}".format)
def scenario(request, tmp_path_factory):
    return Scenario(request.param, tmp_path_factory.mktemp("properties"))


@pytest.mark.parametrize("check", PROPERTIES)
def test_property(scenario, check):
    violations = list(check(scenario))
    assert not violations, "\n".join([str(scenario), *violations])
