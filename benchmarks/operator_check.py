"""Record a training step of pretrained models, check it, and report failures, coverage and time.

Usage: python benchmarks/operator_check.py [MODEL:DTYPE...], such as distilgpt2:bfloat16. The default is all four.
"""

import csv
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

from msprobe.pytorch import PrecisionDebugger


def distilgpt2(dtype):
    ids = torch.randint(50257, (2, 32))
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(dtype), {"input_ids": ids, "labels": ids}


def resnet50(dtype):
    batch = {"pixel_values": torch.randn(2, 3, 64, 64).to(dtype), "labels": torch.tensor([1, 2])}
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(dtype), batch


MODELS = {"distilgpt2": distilgpt2, "resnet-50": resnet50}


def record(name, dtype, folder):
    torch.manual_seed(0)
    model, batch = MODELS[name](getattr(torch, dtype))
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    debugger = PrecisionDebugger(task="tensor", level="L1", dump_path=folder)
    debugger.start(model)
    model(**batch).loss.backward()
    optimizer.step()
    debugger.close()


def check(folder):
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-m", "msprobe", "acc_check", "-api_info", folder, "-o", folder], check=True)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    with next(folder.glob("*result*.csv")).open(encoding="utf-8-sig") as file:
        rows = [row for row in list(csv.reader(file))[1:] if "computes nothing" not in row[3]]
    judged, failed = sum(row[1] != "SKIP" for row in rows), sum("error" in row[1:3] for row in rows)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{len(rows)} calls, {judged / len(rows):.1%} judged, {failed} failed, {wall:.0f} s ({cpu:.0f} s of CPU)"


if __name__ == "__main__":
    for choice in sys.argv[1:] or [f"{name}:{dtype}" for name in MODELS for dtype in ("float32", "bfloat16")]:
        with tempfile.TemporaryDirectory() as scratch:
            record(*choice.split(":"), Path(scratch))
            print(f"== {choice}: {check(Path(scratch))}", flush=True)
