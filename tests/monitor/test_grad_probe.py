import csv
import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image

from msprobe import MsprobeError
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.monitor.grad_probe.similarity import GradComparator
from tests.monitor.runs import mlp, train


def probe(folder, seed=0, **options):
    """Record steps 0 and 2 of three. Returns the last gradients."""
    config = folder.with_suffix(".json")
    config.write_text(
        json.dumps({"task": "grad_probe", "dump_path": str(folder), "step": [0, 2], "grad_probe": options})
    )
    model, debugger = mlp(seed), PrecisionDebugger(config)
    debugger.monitor(model)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
    debugger.close()
    return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_level_0_has_checksums_and_no_signs(tmp_path):
    gradient = probe(tmp_path / "run", grad_level="L0", param_list=["2.weight"])["2.weight"]
    assert sorted(path.name for path in tmp_path.glob("run/rank0/*")) == ["grad_summary_0.csv", "grad_summary_2.csv"]
    (row,) = rows(tmp_path / "run/rank0/grad_summary_2.csv")
    assert list(row) == ["param_name", "MD5", "max", "min", "norm", "shape"]
    assert (row["MD5"], row["shape"]) == (hashlib.md5(gradient.tobytes()).hexdigest(), "[8, 8]")
    assert float(row["norm"]) == pytest.approx(np.linalg.norm(gradient))


def test_level_2_has_the_share_of_each_interval(tmp_path):
    gradient = probe(tmp_path / "run", grad_level="L2", bounds=[-0.01, 0])["2.weight"]
    row = rows(tmp_path / "run/rank0/grad_summary_2.csv")[2]
    shares = [np.mean(gradient <= -0.01), np.mean((gradient > -0.01) & (gradient <= 0)), np.mean(gradient > 0)]
    assert list(row)[1:5] == ["(-inf, -0.01]", "(-0.01, 0]", "(0, inf)", "=0"]
    assert list(map(float, list(row.values())[1:5])) == [*shares, np.mean(gradient == 0)]


def test_similarity_is_the_share_of_equal_signs(tmp_path):
    first, second = probe(tmp_path / "a"), probe(tmp_path / "b", seed=1)
    GradComparator.compare_distributed(tmp_path / "a", tmp_path / "b", tmp_path / "out")
    equal = {name: ((first[name] > 0) == (second[name] > 0)).ravel() for name in first}
    equal["summary"] = np.concatenate(list(equal.values()))
    found = rows(tmp_path / "out/rank0/similarities.csv")
    assert list(found[0]) == ["step", "0", "2"]
    assert [(row["step"], float(row["2"])) for row in found] == [(name, same.mean()) for name, same in equal.items()]
    Image.open(tmp_path / "out/rank0/similarities_picture/summary_similarities.png").verify()

    (tmp_path / "b/rank0/step2/0.bias.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(MsprobeError, match="not a whole array"):
        GradComparator.compare(tmp_path / "a/rank0", tmp_path / "b/rank0", tmp_path / "out")
    with pytest.raises(MsprobeError, match="no step folder in common"):
        GradComparator.compare(tmp_path / "a", tmp_path / "b", tmp_path / "out")
