"""Where mindstudio-probe keeps `csv2db`."""

from msprobe_core.database.writing import CSV2DBConfig, csv2db

__all__ = ["CSV2DBConfig", "csv2db"]
