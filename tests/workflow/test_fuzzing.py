from collections import Counter

import pytest

from tests.workflow.dumps import chain
from tests.workflow.fuzzing import trial


@pytest.mark.parametrize("kind", ["dump", "journal", "peer"])
def test_random_damage_gives_a_verdict_or_a_message(kind, peer_samples, tmp_path):
    if kind == "peer":
        runs = [peer_samples / "26.2.0" / "torch_md5_mix" / side for side in ("target", "golden")]
    else:
        target = chain(tmp_path / "target", fault=1, task="tensor", killed=kind == "journal")
        runs = [target, chain(tmp_path / "golden", task="tensor")]
    outcomes = Counter(trial(*runs, seed, files=seed % 4 == 0) for seed in range(80))
    assert outcomes["refused"] > 5 and outcomes["diverged"] > 5
