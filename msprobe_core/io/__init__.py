"""Text, JSON, YAML and CSV as people save them, and writes that appear whole or not at all."""
