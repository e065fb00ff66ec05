"""Each rule on the update, with a case that it must explain and a near one that it must leave to others."""

import math

import pytest

from msprobe_core.compare.blame.deviations import Deviation
from msprobe_core.compare.blame.weights import StateDifference
from msprobe_core.compare.comparators import setting_differences
from msprobe_core.compare.rules import update
from msprobe_core.compare.rules.case import first_reason
from tests.compare.updates.weights import step, weight

OTHER_RATE = step(settings=setting_differences({"lr": ("lr", 0.2)}, {"lr": ("lr", 0.1)}, 0))
FUSED = ("qkv.weight",), ("q.weight", "k.weight", "v.weight")


def case(stage, of=None, ratio=2.0, weights=1, **more):
    error = abs(ratio - 1) / max(ratio, 1) if ratio < math.inf else 1.0
    return update.UpdateCase(Deviation(of or weight(), stage, error, 0.01, ratio, weights=weights), [], **more)


def with_state(error, norms):
    return weight(step=step(state=StateDifference("exp_avg", error, norms)))


CASES = {
    "unrecorded_steps": (case("between", gap=(5, 10)), "between steps 5 and 10", case("between")),
    "optimizer_setting": (case("settings", weight(step=OTHER_RATE)), "0.2 here", case("update")),
    "not_optimised": (case("gradient", weight(step=step(held=(False, True)))), "holds weight here", case("gradient")),
    "loss_scale": (case("gradient", ratio=512, loss_scale=512), "scale of 512", case("gradient", loss_scale=512)),
    "pooled_gradient": (
        case("gradient", weight(pooled=FUSED)),
        "qkv",
        case("gradient", weight(pooled=FUSED), weights=5),
    ),
    "received_gradient": (case("gradient"), "2 times the golden one", case("update")),
    "optimizer_state": (case("update", with_state(1.0, (0, 3))), "zero here", case("update", with_state(1e-3, (3, 3)))),
    "other_code": (case("outside", ratio=0.0), "weights in the golden run", case("update")),
    "weight_decay": (case("decay", ratio=0.99), "1.0e-02 of their norm more here", case("update", ratio=0.99)),
    "weight_update": (case("update", ratio=math.inf), "moves weight only here", case("gradient")),
}


@pytest.mark.parametrize("name", [rule.__name__ for rule in update.RULES])
def test_a_rule_explains_its_case(name):
    fitting, words, _ = CASES[name]
    reason = first_reason(update.RULES, fitting)
    assert reason.rule == name
    assert words in reason.message


@pytest.mark.parametrize("name", CASES)
def test_a_rule_leaves_a_near_case_to_others(name):
    assert first_reason(update.RULES, CASES[name][2]).rule != name
