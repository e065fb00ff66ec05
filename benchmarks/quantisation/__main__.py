"""Score the diagnosis on quantised models: python -m benchmarks.quantisation [MODEL...]"""

import argparse
import re
import sys
import warnings

from benchmarks.quantisation.schemes import SCHEMES
from benchmarks.quantisation.trials import scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained = ["distilgpt2", "smollm2", "resnet"]
    parser.add_argument("models", nargs="*", default=pretrained, help="these, or small-gpt2, small-llama, small-resnet")
    parser.add_argument("--match", default="", help="a regular expression for the names of the schemes")
    parser.add_argument("--ways", nargs="+", default=["models"], help="models, statistics, tensor; or as statistics-L0")
    parser.add_argument("--bugs", type=int, default=2, help="how many to plant for each scheme")
    parser.add_argument("--layers", type=int, help="cut each pretrained model to so many blocks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="also print the verdicts that are right")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    schemes, found = [name for name in SCHEMES if re.search(args.match, name)], []
    for model in args.models:
        for score in scores(model, schemes, args.ways, args.bugs, args.seed, args.layers):
            found.append(score)
            if args.verbose or not score.is_right:
                print(
                    f"{'right' if score.is_right else 'WRONG'} {score.name}: {score.verdict}; {score.remark}",
                    flush=True,
                )
    sound, bugs = ([score for score in found if score.is_sound == is_sound] for is_sound in (True, False))
    print(f"{sum(score.is_right for score in sound)} of {len(sound)} sound models are close")
    print(f"{sum(score.is_right for score in bugs)} of {len(bugs)} bugs are the only cause, with a true reason")
    print(f"{sum(score.verdict in ('close', 'identical') for score in bugs)} false all-clears")
    return int(not all(score.is_right for score in found))


if __name__ == "__main__":
    sys.exit(main())
