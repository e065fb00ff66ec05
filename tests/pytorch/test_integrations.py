"""Other programs' call sequences give the folders and steps that they give with mindstudio-probe 26.2.0."""

import os

import pytest
import torch

from msprobe import MsprobeError
from msprobe.pytorch import AclGraphDumper, PrecisionDebugger, seed_all
from msprobe.pytorch.common.utils import seed_all as deep_seed_all
from tests.pytorch import integrations
from tests.pytorch.processes import Child

FIRST, SECOND = ["Module.0.Linear.forward.0"], ["Module.0.Linear.forward.1"]
EXPECTED = {
    "verl": {f"step_{step}/{stage}/step0": FIRST for step in (1, 2) for stage in ("log_prob", "update")},
    # There, the second folder repeats the calls of the first.
    "slime": {"forward/step0": FIRST, "forward/step1": FIRST, "train/step0": SECOND, "train/step1": SECOND},
    "ms_swift": {"step0": FIRST, "step2": FIRST},
    "sglang": {f"step{step}": FIRST for step in range(4)},
    "vllm_ascend": {"step0": FIRST, "step1": [], "step2": FIRST},
}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PrecisionDebugger(dump_path="unused", level="L2").close()  # ends the run of an earlier test


@pytest.mark.parametrize("program", EXPECTED)
def test_call_sequence_of(program):
    assert Child(getattr(integrations, program)).result() == (None, [])
    assert integrations.written() == EXPECTED[program]


def test_a_folder_that_comes_again_in_a_step_keeps_its_calls():
    debugger, model = PrecisionDebugger(integrations.configure()), integrations.network()
    for folder in "aba":
        debugger.service.config.dump_path = f"dump/{folder}"
        debugger.start(model)
        model(torch.ones(2))
        debugger.stop()
    debugger.close()
    assert integrations.written() == {"a/step0": [*FIRST, "Module.0.Linear.forward.2"], "b/step0": SECOND}
    assert debugger.config.dump_path == os.path.abspath("dump")  # noqa: PTH100


def test_debuggers_of_one_run_keep_their_own_models_and_other_settings_begin_anew(caplog):
    models = [torch.nn.Linear(2, 2), integrations.network()]
    debuggers = [PrecisionDebugger(dump_path="dump", level="L0", model=model) for model in models]
    for debugger, model in zip(debuggers, models):
        with debugger:
            model(torch.ones(2))
    assert integrations.written() == {"step0": ["Module.Linear.forward.0"], "step1": FIRST}
    assert PrecisionDebugger(dump_path="dump", level="mix").current_step == 0 and not caplog.messages


@pytest.mark.parametrize(("steps", "reason"), [(0, "start() was never called"), (1, "no module of the model was")])
def test_a_run_that_records_nothing_says_why(caplog, steps, reason):
    debugger = PrecisionDebugger(dump_path="dump", level="L0", model=integrations.network())
    for _ in range(steps):
        with debugger:
            integrations.network()(torch.ones(2))
    debugger.close()
    debugger.close()
    (message,) = caplog.messages
    assert f"nothing was recorded: {reason}" in message


def test_graph_mode_is_told_to_run_eagerly():
    with pytest.raises(MsprobeError, match="--enforce-eager"):
        AclGraphDumper("config.json")


def test_deterministic_mode_sets_the_switches_of_an_ascend():
    def switches():
        deep_seed_all(mode=True)
        names = "HCCL_DETERMINISTIC", "LCCL_DETERMINISTIC", "CLOSE_MATMUL_K_SHIFT", "ATB_LLM_LCOC_ENABLE"
        return [os.environ[name] for name in names]

    assert deep_seed_all is seed_all and Child(switches).result()[0] == ["true", "1", "1", "0"]
