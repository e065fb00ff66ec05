from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

import msprobe
from tests.onnx_runtime.graphs import IDS, WIDTH, seeded, traced


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.start, self.end = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 4)

    def forward(self, ids, mask, past=None, verbose=False):
        hidden = self.embed(ids) * mask[..., None]
        if past is not None:
            hidden = hidden + past[0].sum(1, keepdim=True) - 2 * past[1].sum(1, keepdim=True)
        return {"start": self.start(hidden), "end": self.end(hidden)}


MODEL, MASK = seeded(Heads), torch.ones_like(IDS)
PAST = tuple(torch.randn(2, 2, 3, WIDTH, generator=torch.Generator().manual_seed(0)))


def file(*inputs, outputs=("start", "end")):
    names = ["ids", "mask", "past.key", "past.value"][: 4 if inputs[2:] else 2]
    axes = {name: {0: "batch", 1: "before" if name.startswith("past") else "tokens"} for name in names}
    return traced(MODEL, *inputs, input_names=names, output_names=list(outputs), dynamic_axes=axes)


@pytest.mark.parametrize(
    "inputs",
    [
        (IDS[:1, :3], MASK[:1, :3]),
        UserDict(mask=MASK, ids=IDS, verbose=False),
        {"ids": IDS.int().numpy(), "mask": MASK.bool()},
    ],
)
def test_inputs_in_any_container_size_and_dtype(inputs):
    assert msprobe.compare_models(file(IDS, MASK), MODEL, inputs)


@pytest.mark.parametrize("inputs", [(IDS, MASK, PAST), {"ids": IDS, "mask": MASK, "past": PAST}, (IDS, MASK)])
def test_a_cache_is_several_inputs_and_is_empty_unless_it_is_given(inputs):
    result = msprobe.compare_models(file(IDS, MASK, PAST), MODEL, inputs)
    assert result, result


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"ids": IDS}, "nothing for the file's input 'mask'"), ((IDS, MASK / 2), "cannot hold"), ((IDS[0], MASK), "rank")],
)
def test_inputs_that_do_not_fit_are_named(inputs, message):
    with pytest.raises(msprobe.MsprobeError, match=message):
        msprobe.compare_models(file(IDS, MASK), MODEL, inputs)


def test_outputs_in_another_order_are_right_and_with_swapped_names_wrong():
    reordered = file(IDS, MASK)
    reordered.graph.output.reverse()
    assert msprobe.compare_models(reordered, MODEL, (IDS, MASK))
    assert not msprobe.compare_models(file(IDS, MASK, outputs=("end", "start")), MODEL, (IDS, MASK))


def test_an_export_may_leave_out_an_output_but_another_file_may_not():
    fewer = file(IDS, MASK)
    del fewer.graph.output[0], fewer.graph.node[[node.output[0] for node in fewer.graph.node].index("start")]
    for pair in ((fewer, MODEL), (MODEL, fewer)):
        result = msprobe.compare_models(*pair, (IDS, MASK))
        assert result and any("start, which the export lacks" in note for note in result.details.notes), result
    assert msprobe.compare_models(fewer, file(IDS, MASK), (IDS, MASK)).verdict == "inconclusive"


def test_an_output_that_only_the_file_has_is_a_doubt():
    def one_output(model, *inputs):
        return model(*inputs)["end"]

    result = msprobe.compare_models(file(IDS, MASK), MODEL, (IDS.numpy(), np.asarray(MASK)), call=(None, one_output))
    assert result.verdict == "inconclusive"
