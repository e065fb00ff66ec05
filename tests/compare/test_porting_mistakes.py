"""Common mistakes and harmless rewrites: the module that is named, and the words that say why."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe import compare
from tests.pytorch.models import Lambda

LEVELS = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


def linear(width=16):
    return nn.Linear(16, width)


def batch():
    return torch.randn(4, 8, 16)


def only_cause(result):
    (cause,) = result.causes
    return cause.module, cause.message


def setting(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


def editing(name, edit):
    def change(model):
        weight = model.get_parameter(name)
        weight.data = edit(weight.data)

    return change


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_setting_is_blamed_on_its_module_and_not_on_the_last_layer_inside(diagnose, level):
    block = Lambda(lambda self, x: self.out((x * self.scale).tanh()), out=linear(), scale=1.0)
    result = diagnose(nn.Sequential(linear(), block), batch(), setting("1", "scale", 0.5), level=level)
    assert only_cause(result) == ("1", "scale is 0.5 here and 1 in the golden run")


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_tensor_that_layers_hand_on_does_not_carry_the_blame_to_a_later_one(diagnose, level):
    def layer(self, x, bias):
        y = self.fc(x + bias)
        if self.halves:
            y.register_hook(lambda gradient: gradient / 2)
        return y.tanh(), bias

    def stack(self, x):
        bias = self.bias * 2
        for one in self.layers:
            x, bias = one(x, bias)
        return x

    layers = nn.ModuleList(Lambda(layer, fc=linear(), halves=False) for _ in range(3))
    model = Lambda(stack, layers=layers, bias=nn.Parameter(torch.randn(16)))
    result = diagnose(model, batch(), setting("layers.1", "halves", True), level=level)
    assert only_cause(result)[0].startswith("layers.1")


@LEVELS
def test_a_cell_called_in_a_loop_is_the_recurrent_layer(record, level):
    def unrolled(self, x):
        states = [None]
        for step in x.unbind(1):
            states.append(self.cell(step, states[-1]))
        return torch.stack(states[1:], 1), states[-1]

    golden = Lambda(lambda self, x: self.head(self.rnn(x)[0]), rnn=nn.GRU(16, 16, batch_first=True), head=linear())
    target = copy.deepcopy(golden)
    target.rnn = Lambda(unrolled, cell=nn.GRUCell(16, 16))
    target.rnn.cell.load_state_dict({name[:-3]: weight for name, weight in golden.rnn.state_dict().items()})
    data = batch()
    assert not compare(record(target, data, level=level), record(golden, data, level=level)).causes


@LEVELS
def test_a_fused_projection_is_its_parts(record, level):
    parts = Lambda(lambda self, x: self.out(self.a(x) * self.b(x)), a=linear(), b=linear(), out=linear())
    fused = Lambda(lambda self, x: self.out(torch.mul(*self.ab(x).chunk(2, -1))), ab=linear(32), out=parts.out)
    fused.ab.load_state_dict({k: torch.cat([w, parts.b.state_dict()[k]]) for k, w in parts.a.state_dict().items()})
    data = batch()
    result = compare(record(fused, data, level=level), record(parts, data, level=level))
    assert result.verdict in ("close", "identical")


@LEVELS
def test_a_cast_that_returns_a_parameter_as_it_is_does_not_cut_its_gradient(diagnose, level):
    gain = Lambda(lambda self, x: (x * (1 + self.weight.float())).type_as(x), weight=nn.Parameter(torch.randn(16)))
    model = nn.Sequential(linear(), gain, linear())
    assert diagnose(model, batch(), lambda model: model.bfloat16(), level=level).verdict == "close"


@LEVELS
def test_noise_drawn_into_uninitialised_memory_is_blamed(diagnose, level):
    model = nn.Sequential(linear(), Lambda(lambda self, x: x), linear())
    jitter = setting("1", "function", lambda self, x: x * torch.empty_like(x).uniform_(0.95, 1.05))
    assert only_cause(diagnose(model, batch(), jitter, level=level))[0] == "1"


def test_a_fault_after_the_last_layer_is_found_at_l1(diagnose):
    model = Lambda(lambda self, x: self.fc(x).softmax(self.axis), fc=linear(), axis=-1)
    result = diagnose(model, batch(), setting("", "axis", 1), level="L1", loss=lambda model, x: model(x).sum().detach())
    assert only_cause(result)[0] == ""


def test_an_error_is_followed_through_a_write_to_a_view(diagnose):
    def block(self, x):
        y = x.softmax(self.axis) + 1
        y.view(-1).mul_(2)
        return y.flatten(0, 1)

    model = nn.Sequential(linear(), Lambda(block, axis=-1), linear())
    assert only_cause(diagnose(model, batch(), setting("1", "axis", 1)))[0] == "1"


def test_a_difference_of_spelling_neither_hides_a_later_fault_nor_takes_its_blame_at_l1(diagnose):
    def model(first):
        shift = Lambda(lambda self, x: x * self.table, table=torch.rand(16) + 1)
        return nn.Sequential(Lambda(first, fc=linear()), linear(), shift, linear())

    def change(target):
        target[0].function = lambda self, x: F.linear(x, self.fc.weight) + self.fc.bias
        target[2].table = target[2].table + 0.2

    golden = model(lambda self, x: F.linear(x, self.fc.weight, self.fc.bias))
    module, message = only_cause(diagnose(golden, batch(), change, level="L1"))
    assert module == "2"
    assert message.startswith("mul is given a tensor that the model keeps, and that differs")


@LEVELS
def test_a_wrong_argument_is_blamed_on_the_module_that_chose_it(diagnose, level):
    def block(self, x):
        inner = self.first(x)
        return inner + self.second(x if self.parallel else inner)

    model = nn.Sequential(linear(), Lambda(block, first=linear(), second=linear(), parallel=False), linear())
    assert only_cause(diagnose(model, batch(), setting("1", "parallel", True), level=level))[0] == "1"


def test_a_weight_of_a_layer_that_is_never_called_is_blamed_though_it_drowns_in_bfloat16(diagnose):
    block = Lambda(lambda self, x: x + (x + self.idle.bias).sigmoid() / 100, idle=linear())
    model = nn.Sequential(linear(), block, linear()).bfloat16()
    assert only_cause(diagnose(model, batch().bfloat16(), editing("1.idle.bias", torch.zeros_like)))[0] == "1.idle"


@LEVELS
def test_a_frozen_table_is_named(diagnose, level):
    model = Lambda(
        lambda self, x: self.out(self.fc(x) + self.places(torch.arange(8))),
        fc=linear(),
        places=nn.Embedding(8, 16),
        out=linear(),
    )
    result = diagnose(model, batch(), lambda model: model.places.requires_grad_(False) and None, level=level)
    assert only_cause(result)[0] == "places"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (editing("norm.weight", lambda weight: weight + 1), "weight is the golden one plus 1"),
        (editing("head.weight", lambda weight: weight.half().float()), "the golden one rounded to float16"),
        (setting("", "gain", torch.tensor(1.0)), "gain is 1 here and 4 in the golden run"),
        (setting("embed", "padding_idx", None), "padding_idx is None here and 0 in the golden run"),
        (setting("", "norm", nn.Identity()), "which calls norm"),
        (
            lambda model: setattr(model.head, "weight", model.embed.weight),
            "embed and head share their weight only here",
        ),
    ],
)
def test_the_reason_is_named(diagnose, change, words):
    model = Lambda(
        lambda self, ids: self.head(self.norm(self.embed(ids)) * self.gain),
        embed=nn.Embedding(10, 16, padding_idx=0),
        norm=nn.LayerNorm(16),
        head=linear(10),
    )
    model.register_buffer("gain", torch.tensor(4.0))
    model.norm.weight.data += torch.randn(16) / 10
    model.head.weight.data = model.embed.weight.data.clone()
    assert words in diagnose(model, torch.arange(10), change).causes[0].message


def test_the_differing_input_is_named(record):
    model, data = Lambda(lambda self, x, mask: self.fc(x * mask), fc=linear()), batch()
    dumps = [record(model, mask, lambda model, mask: model(data, mask=mask).sum()) for mask in torch.rand(2, 16)]
    assert only_cause(compare(*dumps)) == ("", "the input data differs in mask")


def train(record, model, data, optimizer=torch.optim.AdamW, **options):
    model = copy.deepcopy(model)
    return record(model, data, steps=2, optimizer=optimizer(model.parameters(), weight_decay=0.1), **options)


def test_another_optimizer_is_named_and_no_one_layer(record):
    model, data = nn.Sequential(linear(), linear(), linear()), batch()
    module, message = only_cause(compare(train(record, model, data, torch.optim.Adam), train(record, model, data)))
    assert module == ""
    assert "it is Adam here and AdamW in the golden run" in message


def test_adam_may_step_anywhere_in_a_row_whose_gradient_is_noise(record):
    def routed(softmax):
        def function(self, x):
            weights = softmax(self.router(self.fc(x)))[..., :7]  # normalised again, so the last row has no effect
            return self.out(x) * (weights / weights.sum(-1, keepdim=True))[..., :1] * 20

        return function

    model, data = Lambda(routed(lambda x: x.softmax(-1)), fc=linear(), router=linear(8), out=linear()), batch()
    golden = train(record, model, data)
    model.function = routed(lambda x: x.log_softmax(-1).exp())
    assert compare(train(record, model, data), golden).verdict == "close"


def test_one_layer_with_another_rate_is_named(record):
    model, data = nn.Sequential(linear(), linear(), linear(), linear()), batch()
    target = copy.deepcopy(model).double()
    groups = [{"params": [layer.weight, layer.bias], "lr": 0.15 if layer is target[1] else 0.1} for layer in target]
    ours = record(target, data.double(), steps=2, optimizer=torch.optim.SGD(groups), level="L0")
    theirs = record(model, data, steps=2, optimizer=torch.optim.SGD(model.parameters(), 0.1), level="L0")
    module, message = only_cause(compare(ours, theirs))
    assert module == "1"
    assert "1.5 times as far" in message


def test_weights_that_have_drifted_apart_between_distant_steps_are_no_all_clear(record):
    model, data = nn.Sequential(linear(), nn.Tanh(), linear()), batch()
    dumps = []
    for dtype in (torch.float64, torch.float32):
        trained = copy.deepcopy(model).to(dtype)
        dumps.append(record(trained, data.to(dtype)))
        for weight in trained.parameters():
            weight.data += torch.randn_like(weight) / 10
        (record(trained, data.to(dtype)) / "step0").rename(dumps[-1] / "step100000000")
    result = compare(*dumps)
    assert result.verdict == "inconclusive"
    assert "the weights have drifted apart" in result.details.notes[0]
