"""Count the mistakes that one call names in each port: python -m benchmarks.first_ports [MODEL...] [--show]"""

import argparse
import sys

from benchmarks.first_ports.cases import MISTAKES, compare, score
from benchmarks.first_ports.kits import KITS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MISTAKES))
    parser.add_argument("--frameworks", nargs="+", default=list(KITS), choices=list(KITS))
    parser.add_argument("--show", action="store_true", help="print each verdict")
    args, has_failed = parser.parse_args(), False
    for name in args.models:
        for framework in args.frameworks:
            draft, fixed = compare(name, framework, set(MISTAKES[name])), compare(name, framework)
            named, false_causes = score(name, draft.causes)
            print(f"{name} in {framework}: {len(named)} of 5 named, {len(false_causes)} other causes;", fixed.verdict)
            if args.show:
                print(draft, *false_causes, "" if fixed else fixed, sep="\n")
            has_failed |= len(named) < 4 or bool(false_causes) or not fixed
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
