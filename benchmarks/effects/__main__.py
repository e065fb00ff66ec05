"""Score the diagnosis on faults that double the outputs' error: python -m benchmarks.effects [MODEL...]"""

import sys

from benchmarks.trials import scoreboard

MODELS = ("minilm", "distilgpt2", "smollm2", "t5", "dinov2", "resnet", "deep", "long")


def record(*arguments):
    from benchmarks.effects.pairs import record_pairs  # a full store is scored without any framework

    return record_pairs(*arguments)


if __name__ == "__main__":
    sys.exit(scoreboard.run(scoreboard.parse_arguments(__doc__, MODELS), record))
