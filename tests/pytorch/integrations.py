"""How other programs call the debugger. It uses only what mindstudio-probe has too, so it also runs on that.

Usage: python integrations.py NAME, in an empty folder. It prints the folders that were written, each with its calls.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

from msprobe.pytorch import PrecisionDebugger, seed_all


def configure(**more):
    settings = {"task": "statistics", "level": "L0", "dump_path": str(Path("dump").absolute()), "statistics": {}}
    Path("config.json").write_text(json.dumps(settings | more))
    return "config.json"


def network():
    return nn.Sequential(nn.Linear(2, 2))


def verl():
    """One debugger. Each stage of each step gets a folder and a reset, and `step` is never called."""
    debugger, model = PrecisionDebugger(config_path=configure()), network()
    for step in (1, 2):
        for stage in ("log_prob", "update"):
            debugger.service.config.dump_path = f"{debugger.config.dump_path}/step_{step}/{stage}"
            debugger.start(model)
            model(torch.ones(2))
            debugger.stop()
            debugger.service._reset_status()


def slime():
    """The stages of a step go to folders of their own, with no reset between them."""
    debugger, model, states = PrecisionDebugger(config_path=configure(step=[0, 1])), network(), []
    for _ in range(3):
        for stage in ("forward", "train"):
            debugger.service.config.dump_path = f"{debugger.config.dump_path}/{stage}"
            debugger.start(model)
            states.append((debugger.service.current_iter, debugger.service.should_stop_service))
            model(torch.ones(2))
            debugger.stop()
        debugger.step()
    assert states == [(0, False)] * 2 + [(1, False)] * 2 + [(2, True)] * 2, states


def ms_swift():
    """A debugger is made in every step."""
    model, config = network(), configure(step=[0, 2])
    for _ in range(3):
        debugger = PrecisionDebugger(config_path=config)
        debugger.start(model=model)
        model(torch.ones(2))
        debugger.stop()
        debugger.step()


def sglang():
    """The runners of the main and of the draft model each make one."""
    seed_all(mode=True)
    config = configure()
    runners = [(PrecisionDebugger(config_path=config), network()) for _ in range(2)]
    for debugger, model in runners * 2:
        debugger.start(model=model, rank_id=0)
        model(torch.ones(2))
        debugger.stop()
        debugger.step()


def vllm_ascend():
    """In eager mode. A run that has nothing scheduled is a step too."""
    debugger, model = PrecisionDebugger(configure()), network()
    for scheduled in (True, False, True):
        debugger.start(model)
        if scheduled:
            model(torch.ones(2))
        debugger.stop()
        debugger.step()


def written():
    """By step folder, whichever way a lone rank is named."""
    files = sorted(Path("dump").rglob("dump.json"))
    return {str(file.parent.parent.relative_to("dump")): list(json.loads(file.read_text())["data"]) for file in files}


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print(written())
