"""A real Triton launch, through its CPU interpreter."""

from msprobe_core.dump.reader import read_dump

SCRIPT = """
import torch, triton
import triton.language as tl
from msprobe.pytorch import PrecisionDebugger

@triton.jit
def scale(source, result, factor, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(result + places, tl.load(source + places) * factor)

with_heuristics = triton.heuristics({"BLOCK": lambda given: len(given["source"])})(scale)
x = torch.arange(4.0)
with PrecisionDebugger(dump_path="dump"):
    scale[(1,)](x, doubled := torch.empty(4), 2.0, BLOCK=4)
    with_heuristics[lambda meta: (1,)](doubled, result := torch.empty(4), 3.0)
assert torch.equal(result, x * 6)
"""


def test_a_launch_is_one_record_with_its_tensors_before_and_after(python, tmp_path):
    (tmp_path / "launch.py").write_text(SCRIPT)
    python("launch.py", env={"TRITON_INTERPRET": "1"})
    dump = read_dump(tmp_path / "dump/step0/rank0/dump.json")
    first, second = (call for call in dump.calls if call.op != "empty")
    assert (first.name, second.name, dump.problems) == ("Triton.scale.0.forward", "Triton.scale.1.forward", [])
    assert [(leaf.label, leaf.tensor.max) for leaf in first.tensors("input")] == [("source", 3), ("result", None)]
    assert [leaf.tensor.max for leaf in second.tensors("output")] == [6, 18]
    assert second.leaves[0].origin == "Triton.scale.0.forward.output.1" and second.source.endswith("launch.py:15")
