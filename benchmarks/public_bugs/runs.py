"""Record a case's three runs. Whether they agree is decided from runs without msprobe."""

import multiprocessing
import pkgutil
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import torch


def _results(function, run, record):
    torch.manual_seed(0)
    return np.concatenate([torch.as_tensor(x).detach().double().flatten().numpy() for x in function(run, record)])


def _record_run(function, run, debugger_class, dump):
    """The results of a plain run, and those of a recorded one."""
    torch.set_num_threads(1)
    plain = _results(function, run, nullcontext)
    debugger = pkgutil.resolve_name(debugger_class)(task="statistics", level="mix", dump_path=dump)

    @contextmanager
    def record(model):
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    recorded = _results(function, run, record)
    debugger.close()
    return plain, recorded


def _error(results, golden):
    return np.linalg.norm(results - golden) / np.linalg.norm(golden)


def record_case(case, folder):
    """Record each run in a process of its own, and return the true errors in words."""
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted recording left
    function, results = pkgutil.resolve_name(f"{__package__}.{case.function}"), {}
    for run in ("golden", "bug", "twin"):
        debugger_class = f"msprobe.{'pytorch' if run == 'golden' else case.framework}:PrecisionDebugger"
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            results[run], recorded = child.submit(_record_run, function, run, debugger_class, folder / run).result()
        if not np.array_equal(recorded, results[run]):
            raise SystemExit(f"{case.function}: recording changed the {run} run's results")
    bug, twin = (_error(results[run], results["golden"]) for run in ("bug", "twin"))
    premise = f"the bug moves the results by {bug:.1e} and the twin by {twin:.1e}; rounding allows {case.rounding:.0e}"
    if not twin <= case.rounding < bug:
        raise SystemExit(f"{case.function}: the premise fails, as {premise}")
    return premise
