"""A recorded program's subprocess. Its arguments are the file of the run's settings, and then Python's own."""

import pickle
import sys
from pathlib import Path

from msprobe_core.plugins import Plugins
from msprobe_core.record.automatic.program import AutomaticRun
from msprobe_core.record.automatic.script import run_script

if __name__ == "__main__":
    settings_file, *command = sys.argv[1:]
    is_module = command[0] == "-m"
    script, *arguments = command[1:] if is_module else command
    with AutomaticRun(pickle.loads(Path(settings_file).read_bytes()), Plugins()):
        run_script(script, arguments, is_module)
