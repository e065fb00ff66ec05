"""Compare distilgpt2 from Hugging Face with a MindSpore port whose modules have other names. Downloads 350 MB once."""

import argparse
import os

os.environ.setdefault("GLOG_v", "3")  # keeps MindSpore's notices off the screen

import port
from transformers import AutoModelForCausalLM, AutoTokenizer

import msprobe

MODEL = "distilbert/distilgpt2"
TEXT = "Two runs of a model should agree. When they do not, one call is to blame, and the rest only inherit its error."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", nargs="?", default="output/distilgpt2", help="where to write the report")
parser.add_argument("--mistake", choices=port.MISTAKES, help=f"plant one in block {port.FAULTY_BLOCK} of the port")
args = parser.parse_args()

ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
original = AutoModelForCausalLM.from_pretrained(MODEL)
ported = port.GPT2(original.config, args.mistake)
result = msprobe.compare_models(ported, original, (ids,), copy_weights=True, out=args.out)
print(result)
