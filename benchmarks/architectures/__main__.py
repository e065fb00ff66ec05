"""Score the diagnosis on transformers architectures: python -m benchmarks.architectures [MODEL...] [--store DIR]"""

import sys

from benchmarks.architectures.catalogue import ARCHITECTURES
from benchmarks.trials import scoreboard


def record(*arguments):
    from benchmarks.architectures.pairs import record_pairs  # a full store is scored without any framework

    return record_pairs(*arguments)


if __name__ == "__main__":
    sys.exit(scoreboard.run(scoreboard.parse_arguments(__doc__, ARCHITECTURES), record))
