"""Score the diagnosis on source code with one token changed: python -m benchmarks.mutants [MODEL...] [--store DIR]"""

import sys

from benchmarks.trials import scoreboard

MODELS = [
    *("llama", "gemma2", "gpt2", "gpt_neox", "bloom", "cohere", "mixtral", "deepseek_v3"),
    *("bert", "deberta-v2", "t5", "bart", "vit", "swin", "resnet", "clip", "whisper", "mamba2"),
    *("training", "sampling"),
]


def record(*arguments):
    from benchmarks.mutants.pairs import record_mutants  # a full store is scored without any framework

    return record_mutants(*arguments)


if __name__ == "__main__":
    sys.exit(scoreboard.run(scoreboard.parse_arguments(__doc__, MODELS), record))
