"""Text, JSON, YAML and CSV as people save them, locks, and writes that appear whole or not at all."""

import os

PathLike = str | os.PathLike[str]
