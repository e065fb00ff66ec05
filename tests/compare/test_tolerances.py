"""What must not be blamed, and the nearest thing to it that must."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe import compare

LEVELS = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sandwich(function, width=32):
    return nn.Sequential(nn.Linear(width, width), Applies(function), nn.Linear(width, 8))


def swapping_in(function):
    return lambda model: setattr(model[1], "function", function)


def blamed(result):
    assert result.verdict != "inconclusive", result.details.notes
    return [cause.module for cause in result.causes]


@LEVELS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), 3), (2, 12, 32)),
        (lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 2, 3)), (4, 4, 20)),
        (lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1)), (3, 4)),
        (lambda: nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), (8, 16)),
        (lambda: sandwich(lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)), (8, 32)),
        (lambda: sandwich(lambda x: (20 * x).softmax(-1)), (8, 32)),
    ],
    ids=["transformer", "bias before batch norm", "tiny", "gradient that is zero", "spelt-out norm", "sharp softmax"],
)
def test_a_dtype_for_the_whole_run_is_no_fault(diagnose, build, shape, dtype, level):
    result = diagnose(build(), torch.randn(shape), lambda model: model.to(dtype), level=level)
    assert (result.verdict, result.causes) == ("close", [])


@LEVELS
def test_a_loss_that_is_nearly_zero_is_no_fault(diagnose, level):
    model, batch = sandwich(torch.tanh), torch.randn(16, 32)
    wanted = model(batch).detach() + 0.01 * torch.randn(16, 8)

    def loss(model, batch):
        return F.mse_loss(model(batch).float(), wanted)

    assert blamed(diagnose(model, batch, lambda model: model.bfloat16(), loss=loss, level=level)) == []

    def other_labels(model, batch):
        output = model(batch)
        return F.mse_loss(output.float(), wanted + 0.003 * torch.randn(16, 8) * (output.dtype == torch.bfloat16))

    assert diagnose(model, batch, lambda model: model.bfloat16(), loss=other_labels, level=level).verdict != "close"


@LEVELS
def test_the_same_run_twice_is_identical(diagnose, level):
    assert diagnose(sandwich(F.gelu), torch.randn(8, 32), lambda model: None, level=level).verdict == "identical"


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_less_exact_kernel_passes_and_another_formula_does_not(diagnose, level):
    def rough_tanh(x):
        return torch.tanh(x) * (1 + 5e-5 * torch.cos(1e3 * x.detach()))

    def tanh_gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    batch = 2 * torch.randn(8, 32)
    assert blamed(diagnose(sandwich(torch.tanh), batch, swapping_in(rough_tanh), level=level)) == []
    assert blamed(diagnose(sandwich(F.gelu), batch, swapping_in(tanh_gelu), level=level)) == ["1"]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_exact_demands_equal_bits(diagnose, task):
    model, batch = sandwich(lambda x: x / 3), torch.randn(8, 32)
    respelt = swapping_in(lambda x: x * (1 / 3))
    assert diagnose(model, batch, respelt, task=task).verdict == "close"
    assert blamed(diagnose(model, batch, respelt, task=task, exact=True)) == ["1"]
    assert diagnose(model, batch, lambda model: None, task=task, exact=True).verdict == "identical"


@LEVELS
def test_a_second_golden_run_sets_the_noise_floor(record, level):
    model, batch = sandwich(lambda x: x * (1 + 1e-2 * torch.randn_like(x))), torch.randn(8, 32)
    golden, noise, healthy = (record(model, batch, level=level) for _ in range(3))
    model[2].register_forward_hook(lambda module, args, output: output * 1.3)
    assert blamed(compare(healthy, golden)) == ["1"]
    assert blamed(compare(healthy, golden, noise=noise)) == []
    assert blamed(compare(record(model, batch, level=level), golden, noise=noise)) == ["2"]


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_tie_may_be_broken_either_way(diagnose, level):
    def by_first(x):
        return x.gather(1, x.detach().round().argmax(1, keepdim=True).expand_as(x))

    def by_last(x):
        return x.gather(1, (31 - x.detach().round().flip(1).argmax(1, keepdim=True)).expand_as(x))

    result = diagnose(sandwich(by_first), torch.randn(8, 32), swapping_in(by_last), level=level)
    assert (result.verdict, result.causes) == ("inconclusive", [])  # no one is to blame, and the outputs do differ
    assert "tie" in " ".join(result.details.notes)


@LEVELS
def test_another_layout_of_activations_and_weights_is_no_fault(diagnose, level):
    class Columns(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.weight, self.bias = nn.Parameter(linear.weight.detach().T.clone()), linear.bias

        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight)

    def respell(model):
        return nn.Sequential(Columns(model[0]), Applies(lambda x: x.T.softmax(0).T), Columns(model[2]))

    assert blamed(diagnose(sandwich(lambda x: x.softmax(1)), torch.randn(32, 32), respell, level=level)) == []


@LEVELS
def test_adam_may_turn_the_noise_of_a_zero_gradient_into_steps(record, level):
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    model, batch = nn.Sequential(layer, nn.Linear(32, 4)), torch.randn(2, 12, 32)
    folders = []
    for one in (copy.deepcopy(model).double(), model):
        optimizer = torch.optim.Adam(one.parameters(), 1e-2, eps=1e-12)
        folders.append(record(one, batch.to(one[1].bias.dtype), level=level, steps=6, optimizer=optimizer))
    assert blamed(compare(*folders)) == []
    assert blamed(compare(*(folder / "step5" for folder in folders))) == []


def test_a_setting_of_most_weights_says_which(record):
    model, batch = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3))), torch.randn(8, 32)
    folders = []
    for version, decay in ((copy.deepcopy(model), 0.1), (model, 0.0)):
        first, *others = version.parameters()
        optimizer = torch.optim.AdamW([{"params": [first]}, {"params": others, "weight_decay": decay}])
        folders.append(record(version, batch, optimizer=optimizer))
    assert "for 5 weights, such as 0.bias, and agrees for 1" in compare(*folders).causes[0].message


def test_an_optimizer_setting_is_blamed_within_its_step(record):
    model, batch = sandwich(torch.tanh), torch.randn(8, 32)
    folders = [
        record(one, batch, optimizer=torch.optim.AdamW(one.parameters(), weight_decay=decay))
        for one, decay in ((copy.deepcopy(model), 0.0), (model, 0.01))
    ]
    (cause,) = compare(*folders).causes
    assert (cause.phase, cause.message) == (
        "optimizer",
        "the optimizer's weight_decay is 0 here and 0.01 in the golden run",
    )


def test_weights_loaded_crosswise_name_each_other(diagnose):
    def cross(model):
        model[0].weight, model[1].weight = model[1].weight, model[0].weight

    result = diagnose(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8), cross)
    assert result.causes[0].message == "weight holds the values of the golden run's 1.weight"


def test_comparing_nothing_is_no_all_clear(record):
    model, batch = sandwich(torch.tanh), torch.randn(8, 32)
    assert compare(*(record(model, batch, task="structure") for _ in range(2))).verdict == "inconclusive"


def test_other_levels_and_tasks_compare_on_what_they_share(record):
    model, batch = sandwich(torch.tanh), torch.randn(8, 32)
    golden = record(model, batch, level="L0", task="tensor", steps=2)
    model[1].function = torch.sigmoid
    result = compare(record(model, batch, level="mix"), golden)
    assert blamed(result) == ["1"]
    notes = " ".join(result.details.notes)
    assert "step 1" in notes and "level L0" in notes and "task tensor" in notes


def test_an_update_that_writes_nan_is_blamed(record):
    model, batch = sandwich(torch.tanh), torch.randn(8, 32)
    broken = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(broken.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: broken[2].bias.data[:1].fill_(torch.nan))
    target = record(broken, batch.double(), level="L0", steps=2, optimizer=optimizer)
    golden = record(model, batch, level="L0", steps=2, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert [(cause.step, cause.phase, cause.module) for cause in compare(target, golden).causes] == [
        (0, "optimizer", "2")
    ]


@LEVELS
def test_a_drift_with_no_one_call_to_blame_is_no_all_clear(diagnose, level):
    chaotic = nn.Sequential(nn.Linear(8, 8), *(Applies(lambda x: torch.sin(3 * x)) for _ in range(40)))
    assert diagnose(chaotic, torch.randn(64, 8), lambda model: model.double(), level=level).verdict == "inconclusive"


def test_the_gradient_of_a_broadcast_operand_may_gather_the_errors_of_its_terms(diagnose):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(8, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.head(x + self.table(torch.arange(8))[None])

    def loss(model, batch):
        return F.mse_loss(model(batch).float(), wanted)

    model, batch = Shifted(), torch.randn(64, 8, 32)
    wanted = (model(batch).detach().mean(0) + 0.033 * torch.randn(8, 32)).expand(64, 8, 32)
    assert blamed(diagnose(model, batch, lambda model: model.bfloat16(), loss=loss, level="mix")) == []


class Weighted(nn.Module):
    def forward(self, x, weights):
        return x * weights


class Routed(nn.Module):
    """It hands positive weights to a layer, as a router does, and has no non-differentiable point."""

    def __init__(self):
        super().__init__()
        self.layer, self.weighted, self.loses_gradient = nn.Linear(32, 32), Weighted(), False

    def forward(self, x):
        hidden = self.layer(x)
        if self.loses_gradient:
            hidden.register_hook(lambda gradient: gradient * (torch.arange(32) % 16 > 0))
        return self.weighted(hidden * 2, x.sigmoid() + 0.5)


@pytest.mark.parametrize("loses_gradient", [False, True])
def test_positive_weights_are_no_sign_of_a_relu(diagnose, loses_gradient):
    def change(model):
        model[0].loses_gradient = loses_gradient
        return model.bfloat16()

    result = diagnose(nn.Sequential(Routed()), torch.randn(64, 32), change, level="L0")
    assert (result.verdict == "close") != loses_gradient


class ScaledBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        return x + 0.03 * self.down(self.activation(self.up(x)))


def test_a_difference_that_a_layer_scale_hides_is_blamed_where_it_begins(diagnose):
    def change(model):
        model[1].activation = nn.SiLU()
        return model.bfloat16()

    result = diagnose(nn.Sequential(nn.Linear(32, 32), ScaledBranch()), torch.randn(64, 32), change, level="L0")
    assert [(cause.module, cause.phase) for cause in result.causes] == [("1.activation", "forward")]


class Regrouped(nn.Module):
    """It gives eight rows for each that it takes. Regrouping four rows keeps their order."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.regroups = nn.Linear(32, 32), nn.Linear(32, 256), False

    def forward(self, x):
        x = self.first(x)
        if self.regroups:
            x = x.unflatten(0, (4, -1)).transpose(0, 1).flatten(0, 1)
        return self.second(x).view(-1, 32)


def test_a_wrong_order_is_not_blamed_in_a_layer_where_it_changes_nothing(diagnose):
    def change(model):
        model[0].regroups = model[1].regroups = True
        return model.bfloat16()

    result = diagnose(nn.Sequential(Regrouped(), Regrouped()), torch.randn(4, 32), change, loss=first_row)
    assert [cause.module for cause in result.causes] == ["1"], result


def first_row(model, batch):
    return model(batch)[8].float().square().mean()
