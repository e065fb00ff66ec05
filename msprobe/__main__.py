import sys

from msprobe_core.cli import main

sys.exit(main())
