"""Jobs and checkers as real processes on 127.0.0.1."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.check.calls.serialisation import Packed, read_content
from msprobe_core.check.online import rpc
from msprobe_core.check.online.folder import FolderTransport, heartbeat
from msprobe_core.check.online.messages import Message, Refused, Unreachable, waiting_files
from msprobe_core.check.online.outbox import Outbox
from msprobe_core.check.online.settings import Link
from msprobe_core.check.settings import read_settings
from msprobe_core.errors import MsprobeError
from tests.check import certificates
from tests.check.conftest import failing, rows_of
from tests.conftest import ROOT

RUN = "20300101000000"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(tmp_path):
    """Start Python in the background, with its output in a log. Whatever still runs at the end is killed."""
    with ExitStack() as cleanup:

        def run(log, *args, **variables):
            output = cleanup.enter_context((tmp_path / log).open("a"))
            path = os.pathsep.join((str(ROOT), os.environ["PYTHONPATH"]))
            environment = {**os.environ, "PYTHONPATH": path, **variables}
            options = {"cwd": tmp_path, "env": environment, "stdout": output, "stderr": output}
            process = cleanup.enter_context(subprocess.Popen([sys.executable, *args], **options))
            cleanup.callback(process.kill)
            return process

        yield run


@pytest.fixture
def authority():
    return certificates.issue("ours")


@pytest.fixture
def tls_path(tmp_path, authority):
    holders = {role: certificates.issue(role, authority) for role in ("server", "client")}
    return certificates.write(tmp_path / "tls", authority, **holders)


def write(path, **content):
    path.write_text(json.dumps(content))
    return path


def test_two_ranks_find_a_faulty_kernel_though_the_checker_is_killed(tmp_path, start, tls_path, cli):
    (tmp_path / "shared").mkdir()
    links = {"tls": {"port": free_port(), "tls_path": tls_path}, "folder": {"nfs_path": "shared"}}
    for name, link in links.items():
        link["queue_mb"] = 0.05
        write(tmp_path / f"{name}.json", task="tensor", dump_path=name, tensor={"online_run_ut": True, **link})
        write(tmp_path / f"{name}-checker.json", task="run_ut", run_ut={"is_online": True, "rank_list": [0, 1], **link})
    write(tmp_path / "offline.json", task="tensor", dump_path="offline")
    (tmp_path / "offline.go").touch()
    configs = ("offline.json", "tls.json", "folder.json")
    jobs = [
        start("jobs.log", "-m", "tests.check.online_job", *configs, RANK=str(rank), PLANTED=fault)
        for rank, fault in enumerate(("", "gradient"))
    ]
    for name in links:
        out = tmp_path / f"{name}-out"
        command = ("-m", "msprobe", "run_ut", "-config", f"{name}-checker.json", "-o", out, "-n", "1", "--check")
        checker = start("checker.log", *command)
        until(lambda out=out: any("rms_norm" in path.read_text("utf-8") for path in out.glob("*result*")))
        checker.kill()
        checker.wait()
        (tmp_path / f"{name}.go").touch()
        assert start("checker.log", *command).wait(240) == 1, (tmp_path / "checker.log").read_text()
    assert [job.wait(240) for job in jobs] == [0, 0]

    cli("acc_check", "-api_info", "offline", "-o", "offline-out", "-n", "1")
    for rank in (0, 1):
        first, second = (rows_of(tmp_path / "offline-out" / f"step{step}" / f"rank{rank}") for step in (0, 1))
        expected = {**first, **{f"{name}@step1": row for name, row in second.items()}}
        assert list(failing(expected)) == ["Torch.tanh.0", "Torch.tanh.0@step1"] * rank
        for name in links:
            assert rows_of(tmp_path / f"{name}-out", f"*result*_rank{rank}.csv") == expected
            assert rows_of(tmp_path / f"{name}-out", f"*details*_rank{rank}.csv")
    for name in links:
        kept = {path.parent.name for path in (tmp_path / f"{name}-out").rglob("*") if path.suffix in (".npz", ".call")}
        assert kept == {"Torch.tanh.0", "Torch.tanh.0@step1"}
        assert not list((tmp_path / name).rglob("*.pt"))
    assert not [path for path in (tmp_path / "shared").rglob("*") if path.is_file()]


def call(name, size=4):
    entry = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [size], "data_name": "x"}
    body = {"input_args": [entry], "output": [entry]}
    return Packed(Message("forward", RUN, name=f"{name}.forward", body=body), {"x": np.ones(size, np.float32)})


class Damaged(Packed):
    def chunks(self):
        yield b"".join(super().chunks())[:-1] + b"\xff"


def test_bad_clients_and_messages_are_refused_and_the_checker_goes_on(tmp_path, start, tls_path, authority):
    port, log = free_port(), tmp_path / "checker.log"
    write(tmp_path / "c.json", acc_check={"is_online": True, "port": port, "tls_path": tls_path, "max_call_mb": 1})
    checker = start("checker.log", "-m", "msprobe", "acc_check", "-config", "c.json", "-o", "out")
    until(lambda: "waiting at 127.0.0.1" in log.read_text())
    strangers = {
        "unable to get local issuer": certificates.issue("client", certificates.issue("theirs")),
        "certificate has expired": certificates.issue("client", authority, days=-1),
        "If it uses TLS": None,
    }
    for reason, holder in strangers.items():
        folder = certificates.write(tmp_path / reason, authority, client=holder) if holder else ""
        transport = rpc.RpcTransport(Link(port=port, tls_path=folder), 0)
        with pytest.raises(Unreachable, match=reason):
            transport.deliver(f"{RUN}-{0:012}.call", call("Torch.abs.9"))
        transport.close()
    trusting = grpc.ssl_channel_credentials((tmp_path / "tls" / "ca.crt").read_bytes())
    with grpc.secure_channel(f"127.0.0.1:{port}", trusting) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.stream_unary(f"/{rpc.SERVICE}/{rpc.METHOD}")(iter([b""]))
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE

    transport = rpc.RpcTransport(Link(port=port, tls_path=tls_path), 0)
    with pytest.raises(Refused, match="oversized"):
        transport.deliver(f"{RUN}-{0:012}.call", call("Torch.abs.8", 1 << 19))
    with pytest.raises(Refused, match="label"):
        transport.deliver("../elsewhere.call", call("Torch.abs.7"))
    messages = [Damaged(Message("step", RUN), {"x": np.zeros(64)}), Packed({"kind": "other"}, {}), call("Torch.load.0")]
    messages += [call("Torch.abs.0"), call("Torch.abs.0"), Packed(Message("end", RUN), {})]
    for number, packed in enumerate(messages):
        transport.deliver(f"{RUN}-{number:012}.call", packed)
    transport.close()
    assert checker.wait(240) == 0
    assert {name: row[0] for name, row in rows_of(tmp_path / "out").items()} == {
        "Torch.load.0": "SKIP",
        "Torch.abs.0": "pass",
    }
    for line in ("is oversized", "checksum does not match", "unknown op", "Messages refused, and so not judged: 4"):
        assert line in log.read_text()


def test_a_slow_checker_slows_the_job_and_loses_nothing(tmp_path):
    link, inbox, size = Link(nfs_path=str(tmp_path), queue_mb=0.1), tmp_path / "rank0", call("x", 10_000).size
    inbox.mkdir()
    outbox, queued, taken = Outbox(FolderTransport(link, 0), RUN, link.queue_bytes, timeout=60), [], []

    def job():
        for number in range(20):
            outbox.put(call(str(number), 10_000))
            queued.append(number)

    threading.Thread(target=job, daemon=True).start()
    with heartbeat([inbox]):
        while len(taken) < 20:
            time.sleep(0.03)
            assert (len(queued) - len(taken)) * size <= 2 * (link.queue_bytes + size)
            for path in waiting_files(inbox)[:1]:
                taken.append(read_content(path)["name"])
                path.unlink()
    outbox.close()
    assert taken == [f"{number}.forward" for number in range(20)]


def train(tmp_path, function, **options):
    config = write(tmp_path / "job.json", task="tensor", tensor={"online_run_ut": True, **options})
    x = torch.ones(10_000, requires_grad=True)
    debugger = PrecisionDebugger(config, dump_path=tmp_path / "dump")
    debugger.start()
    function(x).sum().backward()
    debugger.close()
    return x.grad


@pytest.mark.parametrize("transport", ["folder", "port"])
def test_the_job_trains_on_when_the_checker_stays_away(tmp_path, caplog, transport):
    link = {"nfs_path": str(tmp_path)} if transport == "folder" else {"port": free_port()}
    assert (train(tmp_path, lambda x: x * 2 * 3, checker_timeout=0.3, queue_mb=0.01, **link) == 6).all()
    assert "has been away for 0.3 s" in caplog.text and "Training goes on" in caplog.text


@pytest.mark.parametrize("recompute", [False, True])
def test_recomputed_calls_are_sent_on_request(tmp_path, caplog, recompute):
    caplog.set_level(logging.WARNING)
    options = {"nfs_path": str(tmp_path), "online_run_ut_recompute": recompute}
    train(tmp_path, lambda x: checkpoint(torch.nn.Tanh(), x, use_reentrant=True), **options)
    messages = [read_content(path) for path in waiting_files(tmp_path / "rank0")]
    kinds = [message["kind"] for message in messages if "tanh" in message["name"]]
    assert kinds == ["forward"] + ["forward", "backward"] * recompute
    assert ("set `online_run_ut_recompute`" in caplog.text) != recompute


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({}, "needs a `port`"),
        ({"port": 70000}, "from 1 to 65535"),
        ({"nfs_path": "absent"}, "is no folder"),
        ({"port": 1, "tls_path": "."}, "lacks ca.crt"),
        ({"port": 1, "host": "0.0.0.0"}, "allow_plaintext"),
    ],
)
def test_bad_links_fail_at_start_up(tmp_path, keys, complaint):
    config = write(
        tmp_path / "c.json", task="tensor", tensor={"online_run_ut": True, **keys}, run_ut={"is_online": True, **keys}
    )
    for reader in (PrecisionDebugger, read_settings):
        with pytest.raises(MsprobeError, match=complaint):
            reader(config)


def test_a_port_that_is_taken_fails_at_start_up(tmp_path, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        write(tmp_path / "c.json", acc_check={"is_online": True, "port": taken.getsockname()[1]})
        assert "Cannot listen on 127.0.0.1" in cli("acc_check", "-config", "c.json", status=2).stderr
