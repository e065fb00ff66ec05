"""Score the diagnosis on ONNX files against PyTorch: python -m benchmarks.onnx_files [MODEL...] [--store DIR]"""

import sys

from benchmarks.trials import scoreboard

MODELS = (
    "minilm",
    "distilgpt2",
    "vit",
    "resnet",
    "small_bert",
    "small_gpt2",
    "small_llama",
    "small_vit",
    "small_resnet",
)


def record(*arguments):
    from benchmarks.onnx_files.pairs import record_pairs  # a full store is scored without any framework

    return record_pairs(*arguments)


if __name__ == "__main__":
    sys.exit(scoreboard.run(scoreboard.parse_arguments(__doc__, MODELS), record))
