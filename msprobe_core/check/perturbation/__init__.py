"""Run each op again with its input slightly changed, and report the unstable ones."""
