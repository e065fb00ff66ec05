import numpy as np

import msprobe

x, weight = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)
for folder, eps in (("golden", 1e-5), ("target", 1e-1)):
    hidden = x @ weight.T
    y = hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + eps)
    with msprobe.DumpBuilder(folder) as dump:
        dump.add_call("fc", "Linear", x, hidden, {"weight": weight})
        dump.add_call("norm", "RMSNorm", hidden, y, settings={"eps": eps}, source="net.py:7")
print(msprobe.compare("target", "golden"))
