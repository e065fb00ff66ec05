"""Whole programs, from their inputs to their last update, as lists of statements of which any one can be edited."""

import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 16
OPS = {
    "tanh": torch.tanh,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "softmax over the tokens": lambda x: x.softmax(1),
    "scaled": lambda x: x * 1.25,
    "shifted": lambda x: x + 0.5,
    "clamped": lambda x: x.clamp(-0.3, 0.3),
    "flipped": lambda x: x.flip(-1),
    "rolled": lambda x: x.roll(1, 1),
    "centred": lambda x: x - x.mean(-1, keepdim=True),
    "summed up": lambda x: x.cumsum(1),
    "half detached": lambda x: (x + x.detach()) / 2,
    "rounded": lambda x: x + ((4 * x).round() / 4 - x).detach(),
}
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "linear without bias": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "frozen linear": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "layer norm with a large epsilon": lambda: nn.LayerNorm(WIDTH, 0.1),
    "batch norm": lambda: nn.BatchNorm1d(5),
    "slow batch norm": lambda: nn.BatchNorm1d(5, momentum=0.01),
    "gelu": nn.GELU,
}
RETURNS = {
    "tuple": lambda main, side: (main, side),
    "dict": lambda main, side: {"main": main, "side": side},
    "object": lambda main, side: SimpleNamespace(main=main, side=side),
}
EDITS_OF_THE_RETURN = {
    "as it is": lambda main, side: (main, side),
    "swapped": lambda main, side: (side, main),
    "cut": lambda main, side: (main, side[:, 1:]),
    "none": lambda main, side: (main, None),
    "twice": lambda main, side: (main, main),
}
ENDS = {
    "nothing": None,
    "argmax": lambda x: x.argmax(-1),
    "argmin": lambda x: x.argmin(-1),
    "mean": lambda x: x.mean(1),
    "sum": lambda x: x.sum(1),
    "mean square": lambda x: x.square().mean(),
    "mean magnitude": lambda x: x.abs().mean(),
}
ONLY_LOGGING = ({"nothing", "mean square"}, {"nothing", "mean magnitude"})
LOSSES = {
    "mse": lambda x: F.mse_loss(x, torch.ones_like(x)),
    "huber": lambda x: F.huber_loss(x, torch.ones_like(x), delta=0.1),
    "log cosh": lambda x: (x - 1).cosh().log().mean(),
}
ON_THE_LOSS = {"halved": lambda loss: loss / 2, "offset": lambda loss: loss + 1, "root": torch.sqrt}
ON_THE_WEIGHTS = {
    "zero_grad": None,
    "clip": lambda weights: nn.utils.clip_grad_norm_(weights, 0.01),
    "halve the gradients": lambda weights: [weight.grad.mul_(0.5) for weight in weights if weight.grad is not None],
    "forget a gradient": lambda weights: setattr(weights[-1], "grad", None),
    "decay by hand": lambda weights: [weight.data.mul_(0.9) for weight in weights],
}
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "fast sgd": lambda weights: torch.optim.SGD(weights, 0.2),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "decay": lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.1),
    "all but the head": lambda weights: torch.optim.SGD(weights[:-2], 0.1),
}
LISTS = {"before": OPS, "body": OPS | LAYERS, "side": OPS, "after": OPS}
TRAINING_LISTS = {"on_the_loss": ON_THE_LOSS, "before_update": ON_THE_WEIGHTS, "after_update": ON_THE_WEIGHTS}


@dataclass(frozen=True)
class Program:
    """A list holds pairs of a number, which names and seeds a layer, and a key of the table above."""

    before: tuple
    body: tuple
    side: tuple
    """What the model's second output goes through."""
    after: tuple
    container: str
    end: str
    returned: str = "as it is"
    trains: bool = False
    loss: str = "mse"
    on_the_loss: tuple = ()
    before_update: tuple = ()
    optimizer: str = "sgd"
    after_update: tuple = ((0, "zero_grad"),)
    steps: int = 1


def random_program(draw: random.Random):
    def statements(table, fewest, most):
        return tuple(enumerate(draw.choices(list(table), k=draw.randint(fewest, most))))

    return Program(
        before=statements(OPS, 0, 1),
        body=statements(OPS | LAYERS, 2, 4),
        side=statements(OPS, 1, 2),
        after=statements(OPS, 0, 1),
        container=draw.choice(list(RETURNS)),
        end=draw.choice(list(ENDS)),
        trains=draw.random() < 0.5,
        loss=draw.choice(list(LOSSES)),
        on_the_loss=statements(ON_THE_LOSS, 0, 1),
        optimizer=draw.choice(list(OPTIMIZERS)),
        steps=draw.randint(1, 2),
    )


def edited(program, draw: random.Random):
    """The program with one statement changed, dropped or added, and a description of that."""
    lists = LISTS | TRAINING_LISTS if program.trains else LISTS
    choices = {"returned": EDITS_OF_THE_RETURN, "steps": (1, 2, 3)}
    choices |= {"loss": LOSSES, "optimizer": OPTIMIZERS} if program.trains else {"end": ENDS}
    field = draw.choice([*lists, *choices])
    old = getattr(program, field)
    if field in choices:
        # A number that only one run computes from the outputs is taken for logging, as docs/diagnosis.md says.
        others = [choice for choice in choices[field] if choice != old and {choice, old} not in ONLY_LOGGING]
        new = draw.choice(others)
    else:
        statements = list(old)
        edit = draw.choice(("change", "drop", "add")) if old else "add"
        place = draw.randint(0, len(old)) if edit == "add" else draw.randrange(len(old))
        number = 9 if edit == "add" else statements.pop(place)[0]
        if edit != "drop":
            statements.insert(place, (number, draw.choice(list(lists[field]))))
        new = tuple(statements)
    return replace(program, **{field: new}), f"{field}: {old} -> {new}"


def _through(statements, table, value):
    for _, name in statements:
        value = table[name](value)
    return value


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self._program = program
        layers = {f"layer{number}": name for number, name in program.body if name in LAYERS}
        for path, name in {"first": "linear", **layers, "head": "linear"}.items():
            torch.manual_seed(sum(path.encode()))
            self.add_module(path, LAYERS[name]())

    def forward(self, x):
        program, x = self._program, self.first(x)
        for number, name in program.body:
            x = self.get_submodule(f"layer{number}")(x) if name in LAYERS else OPS[name](x)
        outputs = self.head(x), _through(program.side, OPS, x)
        return RETURNS[program.container](*EDITS_OF_THE_RETURN[program.returned](*outputs))


def run(program, dtype, debugger):
    """Gives the program's results by name: what the model returns, the last value, and the weights and buffers."""
    model = Model(program).to(dtype)
    weights = list(model.parameters())
    optimizer, results = OPTIMIZERS[program.optimizer](weights), {}

    def work_on_the_weights(statements):
        for _, name in statements:
            if name == "zero_grad":
                model.zero_grad()
            else:
                ON_THE_WEIGHTS[name](weights)

    for step in range(program.steps):
        x = torch.randn(4, 5, WIDTH, generator=torch.Generator().manual_seed(step)).to(dtype)
        debugger.start(model)
        with torch.set_grad_enabled(program.trains):
            output = model(_through(program.before, OPS, x))
            output = vars(output) if program.container == "object" else output
            main, side = output.values() if isinstance(output, dict) else output
            last = _through(program.after, OPS, main)
            if program.trains:
                last = _through(program.on_the_loss, ON_THE_LOSS, LOSSES[program.loss](last))
                last.backward()
                work_on_the_weights(program.before_update)
                optimizer.step()
                work_on_the_weights(program.after_update)
            elif program.end != "nothing":
                last = ENDS[program.end](last)
        debugger.stop()
        debugger.step()
        results |= {f"main {step}": main, f"side {step}": side, f"last {step}": last}
    debugger.close()
    return results | (model.state_dict() if program.trains else dict(model.named_buffers()))


def distance(ours, theirs):
    """The largest error among the results; 1 where one has no partner of its shape."""
    errors = [0.0]
    for name in ours.keys() | theirs.keys():
        a, b = ours.get(name), theirs.get(name)
        if a is None or b is None or a.shape != b.shape:
            errors.append(float(a is not b))
        else:
            a, b = a.detach().double(), b.detach().double()
            errors.append(float((a - b).norm() / max(a.norm(), b.norm(), 1e-3)))
    return max(errors)
