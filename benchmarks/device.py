"""Check msprobe on an accelerator against the CPU, and print what recording costs there. It needs no network.

python -m benchmarks.device                  the first accelerator
python -m benchmarks.device --device cuda:1  or `npu`, or `cpu`
python -m benchmarks.device --npu-double     the `npu` test double, which computes on the CPU

The exit status is 1 if a line says FAILED.
"""

import argparse
import importlib
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import torch

import msprobe
from benchmarks.decoder import SIZES, build
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.workflow.device_check import attempt, check_device
from msprobe_torch import npu
from msprobe_torch.accelerator.trial import TorchTrial
from msprobe_torch.reduced_floats import reduced_precision

FAULTY_MODULE = "blocks.1.mlp"
FAULTS = {"float32": 1.01, "TF32": 1.05, "bfloat16": 1.25}
"""By precision, the factor that is planted on that module's output."""
TIMED_STEPS = 3


@contextmanager
def tf32(device, is_on):
    """For matrix products. An NPU has HF32 in its place, and a CPU has neither."""
    owner, name = torch.backends.cuda.matmul, "allow_tf32"
    if torch.device(device).type == "npu":
        owner, name = npu.driver().matmul, "allow_hf32"
    before = getattr(owner, name)
    setattr(owner, name, is_on)
    try:
        yield
    finally:
        setattr(owner, name, before)


def decoder(device="cpu", precision="float32", factor=None):
    model, ids = build("small", layers=2)
    if factor:
        model.get_submodule(FAULTY_MODULE).register_forward_hook(lambda module, inputs, output: output * factor)
    return model.to(device, torch.bfloat16 if precision == "bfloat16" else torch.float32), ids.to(device)


def record(folder, model, ids):
    with PrecisionDebugger(dump_path=folder, level="mix", model=model) as debugger:
        model(ids).backward()
    debugger.close()


def by_dumps(target, golden):
    with tempfile.TemporaryDirectory(prefix="msprobe-") as folder:
        record(Path(folder, "target"), *target)
        record(Path(folder, "golden"), *golden)
        return msprobe.compare(Path(folder, "target"), Path(folder, "golden"), workers=1)


def by_models(target, golden):
    return msprobe.compare_models(target[0], golden[0], (golden[1],))


def check_verdict(compare, device, precision, factor):
    with tf32(device, precision == "TF32"):
        result = compare(decoder(device, precision, factor), decoder())
        has_no_tf32 = precision == "TF32" and not reduced_precision(torch.device(device).type)["tf32"]
    blamed = [cause.module for cause in result.causes]
    evidence = f"the verdict is {result.verdict}" + "".join(f", in {module or 'the model'}" for module in blamed[:3])
    if has_no_tf32:
        evidence += "; this device has no TF32, so it computed in float32"
    return blamed == [FAULTY_MODULE] if factor else bool(result), evidence


def check_verdicts(device):
    for precision, factor in FAULTS.items():
        for name, compare in (("compare", by_dumps), ("compare_models", by_models)):
            check = partial(check_verdict, compare, device, precision)
            yield attempt(f"{name}: healthy {precision} is close to the CPU", partial(check, None))
            yield attempt(f"{name}: a factor of {factor} is found in {precision}", partial(check, factor))


def seconds_per_step(device, size, level):
    """The median, after one step to warm up. Without a `level`, nothing is recorded."""
    model, ids = build(size)
    model, ids, times = model.to(device), ids.to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=False)
    with tempfile.TemporaryDirectory(prefix="msprobe-") as folder:
        debugger = PrecisionDebugger(dump_path=folder, level=level, model=model) if level else None
        for _ in range(1 + TIMED_STEPS):
            began = time.perf_counter()
            with debugger or nullcontext():
                optimizer.zero_grad()
                model(ids).backward()
                optimizer.step()
            torch.get_device_module(device).synchronize(device)
            times.append(time.perf_counter() - began)
        if debugger:
            debugger.close()
    return median(times[1:])


def print_costs(device, sizes):
    print("The wall time of a training step, and that of a recorded one as a multiple of it:")
    for size in sizes:
        plain = seconds_per_step(device, size, None)
        costs = (f"{level} {seconds_per_step(device, size, level) / plain:.1f}" for level in ("L0", "L1", "mix"))
        print(f"  the {size} decoder: {plain * 1000:.0f} ms; {', '.join(costs)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--npu-double", action="store_true")
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES), help="the decoders to time")
    args = parser.parse_args()
    if args.npu_double:
        importlib.import_module("tests.pytorch.npu_double")
        args.device = "npu"
    try:
        trial = TorchTrial(args.device)
    except msprobe.MsprobeError as error:
        parser.error(str(error))
    if args.device == "auto" and trial.device == "cpu":
        parser.error("No accelerator was found. To run the checks on the processor, give `--device cpu`.")
    print(f"{trial.device} ({trial.description})")
    statuses = []
    for status, claim, evidence in chain(check_device("pytorch", trial), check_verdicts(trial.device)):
        print(f"  {status:7} {claim} ({evidence})", flush=True)
        statuses.append(status)
    print_costs(trial.device, args.sizes)
    return int("FAILED" in statuses)


if __name__ == "__main__":
    sys.exit(main())
