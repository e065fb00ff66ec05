"""Find a real defect: under msadapter 0.5.0b1 on a CPU, `tensor / x` gives the right value and cuts the gradient.

Run this with MindTorch's interpreter. It runs train.py there and under PyTorch, and compares the two.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch_python", help="the interpreter of an environment with PyTorch and msprobe-torch")
    parser.add_argument("out", nargs="?", type=Path, default=Path("output/division"), help="where to write")
    parser.add_argument("--multiply", action="store_true", help="scale with * 0.25, which avoids the defect")
    args = parser.parse_args()
    os.environ.setdefault("GLOG_v", "3")  # keeps MindSpore's notices off the screen

    out = args.out
    for name, python in (("pytorch", args.torch_python), ("mindtorch", sys.executable)):
        print(f"{name}:", end=" ", flush=True)
        if status := subprocess.call([python, TRAIN, out / name, *["--multiply"] * args.multiply]):
            return status
    command = ["msprobe", "compare", "-tp", out / "mindtorch", "-gp", out / "pytorch", "-o", out / "result"]
    print("\n$", *command, flush=True)
    return subprocess.call([sys.executable, "-m", *command])


if __name__ == "__main__":
    sys.exit(main())
