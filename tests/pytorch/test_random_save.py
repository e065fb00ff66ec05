import csv
import random

import numpy as np
import torch

from msprobe.pytorch import random_save
from msprobe_torch import random_log


def draw():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    dropout, x = torch.nn.Dropout(), torch.ones(1, 4, 4)
    values = [random.random(), np.random.rand(), np.random.default_rng(0).normal(), dropout(x), dropout.eval()(x)]
    values += [torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=rate) for rate in (0.0, 0.5)]
    return repr([*values, torch.randn(2), torch.randn(2), x.uniform_()])


def test_each_draw_is_listed_and_none_is_changed(tmp_path):
    expected = draw()
    with random_log._watching:
        random_save(tmp_path)
        assert draw() == expected
    (path,) = tmp_path.glob("random_proc*_*.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["api_name"] for row in rows] == [
        *("python_random.random.0", "numpy_random.rand.0", "numpy_random.Generator.normal.0"),
        *("functional_random.dropout.0", "functional_random.scaled_dot_product_attention.0"),
        *("torch_random.randn.0", "torch_random.randn.1", "tensor_random.uniform_.0"),
    ]
    assert "test_random_save.py, line 14, in draw" in rows[0]["stack"].splitlines()[0]
