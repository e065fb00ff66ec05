"""Dumps and monitor output that are written with NumPy alone."""

import msgspec
import numpy as np

from msprobe_core.monitor.alerts.anomalies import ANOMALY_FILE, Anomaly, as_json
from msprobe_core.monitor.output.folders import MANIFEST, Manifest, Watched
from msprobe_core.record.building.builder import DumpBuilder

LAYERS = [f"base_model.language_model.decoder.layers.{number}.self_attention.query" for number in range(40)]


def one_layer(folder, shape, errors):
    """A tensor dump of a layer whose output has `errors` added, by index."""
    given = np.random.default_rng(0).standard_normal(shape, np.float32)
    output = np.tanh(given)
    for index, error in errors.items():
        output[index] += error
    with DumpBuilder(folder, task="tensor") as dump:
        dump.add_call("act", "Tanh", given, output, source="model.py:3")
        dump.add_call("", "Model", given, output)
    return folder


def growing(folder, steps=3, layers=6):
    """Each layer multiplies by 1,000 in step 0, and by ten times more in each later one."""
    with DumpBuilder(folder) as dump:
        for step in range(steps):
            value = first = np.full((2, 4), 1.5, np.float32)
            for layer in range(layers):
                given, value = value, value * np.float32(10 ** (3 + step))
                dump.add_call(f"layers.{layer}", "Scale", given, value)
            dump.add_call("", "Model", first, value)
            dump.step()
    return folder


def monitored(root, steps, started=0):
    """The gradient of layer 30 is 1,000 times its size in step 40, and that of layer 12 20 times in step 20."""
    folder = root / f"Jan01_00-00-{started:02}-rank0-0"
    folder.mkdir(parents=True)
    spikes = {(LAYERS[30], 40): 1000, (LAYERS[12], 20): 20}
    rows = [(name, step, spikes.get((name, step), 1) * (1 + step / 100)) for step in steps for name in LAYERS]
    for table, ending, ops in (("grad_reduced", "weight", ("norm", "max")), ("actv", "output", ("norm",))):
        lines = [f"0,{name}.{ending},{step}" + f",{value}" * len(ops) for name, step, value in rows]
        (folder / f"{table}_0-999.csv").write_text("\n".join([f"vpp_stage,name,step,{','.join(ops)}", *lines, ""]))
    count = len(steps)
    watched = Watched(ranks=[0], steps=count, first_step=steps[0], last_step=steps[-1], checked_finite=count)
    manifest = Manifest(started=started, job=str(started), rules=["AnomalyTurbulence"], watched=watched)
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    if 40 in steps:
        spike = Anomaly(rank=0, step=40, tag_name=f"0:{LAYERS[30]}.weight/rank0/post_grad", message="It jumps.")
        (folder / ANOMALY_FILE).write_text(as_json([spike]))
    return root
