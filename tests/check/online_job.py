"""One rank of a job on the npu double. Usage: CONFIG...; the second step of each waits for the file CONFIG.go."""

import sys
import time
from pathlib import Path

from msprobe.pytorch import PrecisionDebugger
from tests.check import faulty_npu

for config in sys.argv[1:]:
    debugger = PrecisionDebugger(config)
    for step in range(2):
        given = faulty_npu.arguments(step)
        while step and not Path(config).with_suffix(".go").exists():
            time.sleep(0.05)
        debugger.start()
        faulty_npu.step(*given)
        debugger.stop()
        debugger.step()
    debugger.close()
