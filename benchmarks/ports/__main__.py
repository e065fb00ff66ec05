"""Score the diagnosis on ports from mindone and mindcv: python -m benchmarks.ports [MODEL...] [--store DIR]"""

import sys

from benchmarks.trials import scoreboard

MODELS = ("qwen2", "phi3", "gpt2", "albert", "mt5", "resnet", "convnext")


def record(*arguments):
    from benchmarks.ports.pairs import record_pairs  # a full store is scored without any framework

    return record_pairs(*arguments)


if __name__ == "__main__":
    sys.exit(scoreboard.run(scoreboard.parse_arguments(__doc__, MODELS), record))
