import subprocess
import sys

WITHOUT_KERNELS = """
import sys
sys.modules["msprobe_core.numerics._kernel"] = sys.modules["msprobe_core.numerics._pairwise"] = None
sys.modules["torch"] = sys.modules["mindspore"] = None
import numpy as np
from msprobe_core.cli import main
from msprobe_core.numerics.pairwise import pair_sums
from msprobe_core.numerics.summary import summarise
array = np.array([3.0, 4.0])
assert summarise(array).norm == summarise(-array).norm == 5 and pair_sums(array, array).aa == 25
main(["doctor"])
"""


def test_missing_kernels_are_mentioned_once_and_by_the_doctor():
    done = subprocess.run([sys.executable, "-c", WITHOUT_KERNELS], capture_output=True, text=True, check=True)
    assert done.stderr.count("C kernels were not built") == done.stdout.count("C kernels were not built") == 1
