"""`python -m` on this module runs `msprobe monitor`."""

import sys

from msprobe_core.cli import main

if __name__ == "__main__":
    sys.exit(main(["monitor", "--no_page", *sys.argv[1:]]))
