"""The time and memory of comparing two large checkpoints, against one read of both.

Each is one safetensors file of bfloat16 with a large embedding. Both lie in the page cache, which makes the read
as fast as it can be. Usage: python benchmarks/checkpoints.py [GB, default 4] [FOLDER]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

WIDTH = 4096


def write(folder, gigabytes):
    """`golden`, an equal `copy`, and `trained`, in which every weight differs a little."""
    block = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32).astype(ml_dtypes.bfloat16)
    count = round(gigabytes * 2**30 / block.nbytes)
    for name in ("golden", "copy", "trained"):
        if name == "trained":
            block[::7] *= ml_dtypes.bfloat16(1.1)
        weights = {f"layers.{index}.weight": block for index in range(count - count // 3)}
        save_file({"embedding.weight": np.tile(block, (count // 3, 1)), **weights}, folder / f"{name}.safetensors")


def read(*paths):
    buffer, start = bytearray(1 << 20), time.process_time()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.process_time() - start


def compare(*paths):
    """The CPU seconds and the peak megabytes of the command."""
    command = [sys.executable, "-m", "msprobe", "config_check", "-c", *paths, "-o", paths[0].parent]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:  # in a process of its own, since a child inherits its parent's peak
        sys.exit(write(Path(sys.argv[2]), float(sys.argv[3])))
    size = sys.argv[1] if len(sys.argv) > 1 else "4"
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if len(sys.argv) > 2 else None) as scratch:
        subprocess.run([sys.executable, __file__, "write", scratch, size], check=True)
        for other in ("copy", "trained"):
            pair = [Path(scratch, f"{name}.safetensors") for name in ("golden", other)]
            reading = min(read(*pair) for _ in range(2))
            seconds, megabytes = compare(*pair)
            print(f"{other:<8}{seconds:.1f} CPU s, {seconds / reading:.1f} times one read of both; {megabytes:.0f} MB")
