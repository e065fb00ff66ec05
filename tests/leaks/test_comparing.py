"""What is hidden is still compared, also with a dump that has it in clear."""

import numpy as np
import pytest
import torch
from torch import nn

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.numerics.numbering import estimate_differing, numbers_of, tally_of, unequal_numbers
from msprobe_core.record.values.positions import PositionFinder

IDS = torch.randint(20, 60, (4, 24), generator=torch.Generator().manual_seed(0))
ACCOUNT = 4111222233334444
PROMPT = "Dear Alice", ACCOUNT, np.int64(ACCOUNT)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(200, 16), nn.Linear(16, 16), nn.Linear(16, 200)
        self.api_key, self.stop_ids = "S3CRET01", [51, 33, 97, 21, 45]
        self.account, self.phones = ACCOUNT, [ACCOUNT + 1, 3]

    def forward(self, ids, prompt, labels):
        logits = self.head(self.mix(self.embed(ids)).tanh())
        return logits, logits.argmax(-1)


def record(
    folder,
    batches=(IDS,),
    change=None,
    prompt=PROMPT,
    labels=None,
    level="L0",
    released=False,
):
    """As `released`, nothing is concealed."""
    torch.manual_seed(0)
    model = Model()
    if change:
        with torch.no_grad():
            change(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with pytest.MonkeyPatch.context() as patch:
        if released:
            patch.setattr("msprobe_core.record.values.readings.TokenGuard", lambda: None)
            patch.setattr("msprobe_core.io.free_text.is_setting", lambda text: True)
            patch.setattr("msprobe_core.io.free_text.may_be_token_ids", lambda items: False)
        with PrecisionDebugger(dump_path=str(folder), level=level, model=model):
            for ids in batches:
                wanted = ids if labels is None else labels(ids)
                logits, _ = model(ids, prompt, wanted)
                (nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum") / 96).backward()
            optimizer.step()
    return folder


@pytest.fixture(scope="module", params=[False, True], ids=["new", "released"])
def golden(request, tmp_path_factory):
    folder = record(tmp_path_factory.mktemp("golden"), level="mix", released=request.param)
    for secret in (b"S3CRET01", b"41112222"):
        assert (secret in (folder / "step0/rank0/dump.json").read_bytes()) == request.param
    return folder


def test_the_same_run_is_identical(golden, tmp_path):
    record(tmp_path, level="mix")
    assert compare(tmp_path, golden).verdict == compare(golden, tmp_path).verdict == "identical"


@pytest.mark.parametrize("batches", [[IDS.flip(0)], IDS.flip(0).split([1, 3])])
def test_the_same_tokens_in_other_places_are_close(golden, tmp_path, batches):
    result = compare(record(tmp_path, batches), golden)
    assert result.verdict == "close", result
    assert result.details.layout


@pytest.mark.parametrize(
    ("change", "module"),
    [
        (lambda model: model.embed.weight.mul_(1.1), "embed"),
        (lambda model: model.embed.weight.normal_(), "embed"),
        (lambda model: model.embed.weight.copy_(model.embed.weight.roll(1, 0)), "embed"),
        (lambda model: model.head.weight[7].neg_(), "head"),
    ],
)
def test_a_wrong_table_is_named_though_the_batches_differ(golden, tmp_path, change, module):
    result = compare(record(tmp_path, IDS.flip(0).split(2), change), golden)
    assert [cause.module for cause in result.causes[:1]] == [module], result


@pytest.mark.parametrize("account", [ACCOUNT, 5111222233334444])
def test_a_long_integer_is_named_only_if_it_differs(golden, tmp_path, account):
    def change(model):
        model.account = account
        model.register_forward_hook(lambda module, inputs, outputs: (2 * outputs[0], outputs[1]))

    said = str(compare(record(tmp_path, change=change, level="mix"), golden))
    assert ("account is" in said) == (account != ACCOUNT) and "phones" not in said


def test_other_tokens_that_repeat_alike_are_no_all_clear(golden, tmp_path):
    assert not compare(record(tmp_path / "same_shape", [IDS + 1]), golden)
    assert not compare(record(tmp_path / "split", (IDS + 1).split(2)), golden)


def test_labels_in_another_order_are_found(golden, tmp_path):
    result = compare(record(tmp_path / "same_shape", labels=lambda ids: ids.roll(1, 1), level="mix"), golden)
    assert result.verdict == "diverged"
    result = compare(record(tmp_path / "split", IDS.split(2), labels=lambda ids: ids.roll(1, 1)), golden)
    assert [cause.module for cause in result.causes[:1]] == [""], result


def test_the_tally_counts_the_elements_that_differ():
    draw = np.random.default_rng(0)
    for count in (1, 2, 10, 300) * 10:
        ids = draw.integers(0, 50_000, 500)
        changed = ids.copy()
        changed[draw.permutation(500)[:count]] += 1
        assert count / 5 < estimate_differing(tally_of(ids), tally_of(changed)) < 3 * count
        assert unequal_numbers(numbers_of(ids), numbers_of(changed)).sum() <= count
        assert tally_of(ids) == tally_of(ids.astype(np.int32).reshape(5, -1))


def test_positions_are_told_from_ids():
    finder = PositionFinder()
    assert not finder.are_positions(np.array([[41], [39], [40]]), False)
    for positions in (
        [[1, 1, *range(38)], list(range(40)), [1, *range(39)]],
        [[38], [40], [39]],
        [39, 41, 40, 0, 1, 2],
    ):
        assert finder.are_positions(np.array(positions), False), positions
    for ids in ([[12], [33], [20]], [464, 3290, 318, 922], [7, 7, 7, 25, 13]):
        assert not finder.are_positions(np.array(ids), False), ids
