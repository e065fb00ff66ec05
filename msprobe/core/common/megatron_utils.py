"""Absent: the picture of a parallel layout."""

from msprobe_core.errors import absent

plot_model_parallelism = ParallelConfig = absent("plot_model_parallelism")
