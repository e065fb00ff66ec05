"""Where mindstudio-probe keeps `seed_all`."""

from msprobe.pytorch import seed_all

__all__ = ["seed_all"]
