"""An import path of mindstudio-probe."""

from msprobe.pytorch import seed_all as seed_all
