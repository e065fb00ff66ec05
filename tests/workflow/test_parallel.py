import os
import pty
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from distributed import Client

from msprobe import MsprobeError, compare
from msprobe_core.workflow import cluster, sizing
from msprobe_core.workflow.processes import run_tasks
from tests.workflow.dumps import chain, read_table, verdict_in

RANKS = 64


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for rank in range(RANKS):
        chain(folder / "target", rank=rank, fault=4 if rank == 37 else None, repeat=4)
        chain(folder / "golden", rank=rank, repeat=4)
    return folder / "target", folder / "golden"


@pytest.fixture(scope="module")
def serial(runs, tmp_path_factory):
    return compare(*runs, tmp_path_factory.mktemp("serial"), workers=1)


def start(runs, folder, *args, **options):
    command = [sys.executable, "-m", "msprobe", "compare", "-tp", runs[0], "-gp", runs[1], "-o", folder, *args]
    return subprocess.Popen(command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def drafts(folder):
    with suppress(OSError):
        return len(list(folder.glob(".compare_*/drafts/*")))
    return 0


@pytest.mark.parametrize(("dumps", "said"), [(1, "record less"), (6, "fewer --workers"), (100, "")])
def test_too_little_memory_is_said_before_the_start(runs, monkeypatch, caplog, dumps, said):
    size = (runs[0] / "step0/rank0/dump.json").stat().st_size
    monkeypatch.setattr(sizing, "free_memory", lambda: dumps * size)
    monkeypatch.setattr(sizing, "usable_cores", lambda: 2)
    assert compare(*runs, workers=2, ranks="0-1").verdict == "identical"
    assert ("GB of memory" in caplog.text, said in caplog.text) == (bool(said), True)


def test_processes_give_what_one_gives(runs, serial, tmp_path):
    assert [(cause.rank, cause.module) for cause in serial.causes] == [(37, "b")]
    several = compare(*runs, tmp_path / "several", workers=3, ranks="30-40")
    lone = compare(*runs, tmp_path / "lone", workers=2, ranks=37)
    assert several.details.parts == serial.details.parts[30:41]
    for result in (several, lone):
        assert result.causes == serial.causes
        assert read_table(result.tables[0, 37]) == read_table(serial.tables[0, 37])
    assert (tmp_path / "lone/report.html").stat().st_size


def test_a_process_that_dies_costs_only_its_task():
    outcomes = dict(run_tasks([int, lambda: os.kill(os.getpid(), signal.SIGKILL), partial(int, 2)], workers=2))
    assert (outcomes[0], outcomes[2]) == (0, 2)
    assert "process died" in str(outcomes[1])


def test_a_terminal_shows_progress(runs, tmp_path):
    ours, theirs = pty.openpty()
    with start(runs, tmp_path, "--rank", "0-3", stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while chunk := terminal.read(4096):
                shown += chunk
        assert b"Comparing" in shown and b"4/4" in shown
        assert process.stdout.read().startswith("IDENTICAL")


def test_ctrl_c_leaves_no_file_and_no_process(runs, tmp_path):
    listening = partial(signal.signal, signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    process = start(runs, tmp_path / "out", "--workers", "2", start_new_session=True, preexec_fn=listening)
    wait_for(lambda: drafts(tmp_path / "out") > 2, process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate() == ("", "msprobe: interrupted.\n")
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def dask(tmp_path):
    """Start `dask ...` on this machine's loopback address."""
    with ExitStack() as stack:

        def run(*args):
            local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([sys.executable, "-m", "dask", *args, *local], cwd=tmp_path, **quiet)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        yield run


def test_a_cluster_gives_the_local_verdict_though_a_worker_is_killed(dask, runs, serial, tmp_path, monkeypatch):
    address = free_address()
    dask("scheduler", "--port", address.rpartition(":")[2])
    with Client(address, timeout=60, set_as_default=False) as client:
        with monkeypatch.context() as patch, pytest.raises(MsprobeError, match="has no workers"):
            patch.setattr(cluster, "_CONNECT_TIMEOUT", 2)
            compare(*runs, scheduler=address)
        workers = [dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        client.wait_for_workers(2, timeout=60)
    process = start(runs, tmp_path / "out", "--scheduler", address)
    wait_for(lambda: drafts(tmp_path / "out") > RANKS // 4, process)
    workers[0].kill()
    assert drafts(tmp_path / "out") < RANKS
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "") and "rank 37" in out
    assert verdict_in(tmp_path / "out") == verdict_in(serial.tables[0, 0].parent)
    for rank in range(RANKS):
        assert read_table(next(tmp_path.glob(f"out/*_rank{rank}_*.csv"))) == read_table(serial.tables[0, rank])

    # The same path leads elsewhere in a worker, as that of a local disk does on another machine.
    monkeypatch.chdir(runs[0].parent)
    with pytest.raises(MsprobeError, match=r"worker at tcp://127.0.0.1:\d+ cannot see /proc/self/cwd/target"):
        compare("/proc/self/cwd/target", runs[1], scheduler=address)


def test_an_unreachable_scheduler(runs, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT", 1)
    with pytest.raises(MsprobeError, match="No Dask scheduler answers at tcp"):
        compare(*runs, scheduler=free_address())
