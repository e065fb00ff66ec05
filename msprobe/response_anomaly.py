"""Absent: the check of generated tokens."""

from msprobe_core.errors import absent

analyze_output_anomaly = absent("response_anomaly")
