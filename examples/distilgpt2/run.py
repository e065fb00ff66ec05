"""Compare distilgpt2 from Hugging Face with a MindSpore port that loads the same weights. Downloads 350 MB once."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("GLOG_v", "3")  # keeps MindSpore's notices off the screen

import mindspore as ms
import port
from transformers import AutoModelForCausalLM, AutoTokenizer

import msprobe.mindspore
import msprobe.pytorch

MODEL = "distilbert/distilgpt2"
TEXT = "Two runs of a model should agree. When they do not, one call is to blame, and the rest only inherit its error."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("output/distilgpt2"), help="where to write")
    parser.add_argument("--level", choices=("L0", "L1", "mix"), default="mix")
    parser.add_argument("--task", choices=("statistics", "tensor"), default="statistics", help="tensor writes 2 GB")
    parser.add_argument("--mistake", choices=port.MISTAKES, help=f"plant one in block {port.FAULTY_BLOCK} of the port")
    args = parser.parse_args()
    options = {"task": args.task, "level": args.level}

    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    ported = port.GPT2(model.config, args.mistake)
    port.load_weights(ported, model, args.mistake)

    with msprobe.pytorch.PrecisionDebugger(dump_path=args.out / "pytorch", model=model, **options):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()

    loss_and_gradients = ms.value_and_grad(ported, None, ported.trainable_params())
    with msprobe.mindspore.PrecisionDebugger(dump_path=args.out / "mindspore", model=ported, **options):
        ported_loss, _ = loss_and_gradients(ms.Tensor(ids.numpy()))

    out = args.out
    command = ["msprobe", "compare", "-tp", out / "mindspore", "-gp", out / "pytorch", "-o", out / "result"]
    print(f"The loss is {loss.item():.6f} in PyTorch and {ported_loss.item():.6f} in the MindSpore port.\n")
    print("$", *command, flush=True)
    return subprocess.call([sys.executable, "-m", *command])


if __name__ == "__main__":
    sys.exit(main())
