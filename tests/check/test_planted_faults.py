"""Faulty kernels on the npu double, through the real command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.check.conftest import failing, rows_of
from tests.conftest import ROOT

CULPRITS = {
    1: {"Torch.addmm.0": ["error", "pass"]},
    2: {"Functional.gelu.0": ["error", "pass"]},
    3: {"Torch.tanh.0": ["pass", "error"]},
    4: {"NPU.npu_fusion_attention.0": ["error", "error"]},
}
ON_THE_DOUBLE = ("-d", "npu", "--import", "tests.check.faulty_npu", "-n", "1")
RUN_SCRIPTS = """
import runpy, sys
from tests.check import faulty_npu
scripts, sys.argv = sys.argv[1:], ["reproduce.py"]
for script, fault in zip(scripts, faulty_npu.FAULTS):
    for planted in ({fault}, set()):
        faulty_npu.planted = planted
        try:
            runpy.run_path(script)
        except SystemExit as end:
            print("status", end.code)
"""


@pytest.fixture(scope="module")
def checked(npu_dumps):
    """The check of all five steps, on a machine that has no npu, and what it printed."""
    command = [sys.executable, "-m", "msprobe", "acc_check", "-api_info", "tensor", "-o", "out", "-n", "1", "--check"]
    done = subprocess.run(command, cwd=npu_dumps, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    return npu_dumps / "out", done.stdout


def test_correct_low_precision_kernels_pass(checked):
    rows = rows_of(checked[0] / "step0" / "rank0")
    assert len(rows) > 10
    assert {tuple(row[:2]) for row in rows.values()} == {("pass", "pass")}


@pytest.mark.parametrize("step", CULPRITS)
def test_each_fault_fails_alone(checked, step):
    assert failing(rows_of(checked[0] / f"step{step}" / "rank0")) == CULPRITS[step]


def test_the_summary_says_how_much_and_where(checked):
    assert "Functional.gelu.0: the output is off by 100% at [1, 15, :]" in checked[1]
    assert "faulty_npu.py:" in checked[1]


def test_scripts_fail_on_the_faulty_kernel_and_pass_on_the_mended_one(checked, python):
    scripts = sorted(checked[0].glob("step*/rank0/ut_error_data*/*/reproduce.py"))
    assert not any("msprobe" in script.read_text() for script in scripts)
    output = python("-c", RUN_SCRIPTS, *scripts).stdout
    assert [line for line in output.splitlines() if line.startswith("status")] == ["status 1", "status 0"] * 4


def test_a_statistics_dump_is_replayed_on_made_up_inputs(npu_dumps, cli, tmp_path):
    planted = {"PLANTED": "accumulation last_row gradient mask"}
    done = cli("-f", "pytorch", "run_ut", "-api_info", npu_dumps / "statistics", *ON_THE_DOUBLE, env=planted)
    rows = rows_of(tmp_path)
    assert failing(rows) == {name: row for culprit in CULPRITS.values() for name, row in culprit.items()}
    assert not any("SKIP" in row for row in rows.values())
    assert "Replayed on npu" in done.stdout


def test_a_crash_and_a_hang_cost_one_call_each(npu_dumps, cli, tmp_path):
    dump = npu_dumps / "tensor" / "step0"
    cli("multi_acc_check", "-api_info", dump, "--timeout", "10", *ON_THE_DOUBLE, env={"PLANTED": "crash hang"})
    rows = rows_of(tmp_path)
    assert failing(rows).keys() == {"Functional.gelu.0", "Torch.tanh.0"}
    assert "crashed (Aborted" in rows["Functional.gelu.0"][2]
    assert "did not finish in 10 s" in rows["Torch.tanh.0"][2]
    assert rows["NPU.npu_rms_norm.0"][:2] == ["pass", "pass"]
    assert len(list(tmp_path.glob("ut_error_data*/*/reproduce.py"))) == 2


def test_an_interrupted_check_resumes_with_nothing_lost(npu_dumps, checked, cli, tmp_path):
    dump = npu_dumps / "tensor" / "step0"
    command = [sys.executable, "-m", "msprobe", "acc_check", "-api_info", dump, "-o", tmp_path, *ON_THE_DOUBLE]
    options = {
        "env": {**os.environ, "PLANTED": "hang"},
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, **options) as process:
        while not any("gelu" in path.read_text("utf-8") for path in tmp_path.glob("accuracy_checking_result_*")):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"Add --resume" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    (result,) = tmp_path.glob("accuracy_checking_result_*")
    with result.open("a") as file:
        file.write("Torch.tanh.0,pa")  # as a full disk or a power cut leaves it
    cli("acc_check", "-api_info", dump, "-csv_path", result, "-n", "1")
    whole = checked[0] / "step0" / "rank0"
    assert rows_of(tmp_path) == rows_of(whole)
    assert rows_of(tmp_path, "*details*").keys() == rows_of(whole, "*details*").keys()


def test_the_standards_find_a_fault_from_two_details_files(checked, cli, tmp_path):
    healthy, faulty = (next(checked[0].glob(f"step{step}/rank0/*details*")) for step in (0, 1))
    resaved = tmp_path / "resaved.csv"
    resaved.write_text(healthy.read_text("utf-8-sig"), encoding="gbk")
    cli("api_precision_compare", "-npu", faulty, "-gpu", resaved, "--check", status=1)
    details = rows_of(tmp_path, "api_precision_compare_details_*")
    assert details["Torch.addmm.0.forward.output.0"][-3:-1] == ["error", "ULP误差比对法"]
    assert details["Tensor.transpose.0.forward.output.0"][-3:-1] == ["pass", "二进制一致法"]
    assert rows_of(tmp_path, "api_precision_compare_result_*")["Torch.addmm.0"][0] == "error"


def test_lists_unknown_ops_and_lost_files_are_skipped_with_their_reasons(npu_dumps, cli, tmp_path):
    dump = shutil.copytree(npu_dumps / "tensor" / "step2" / "rank0", tmp_path / "dump")
    document = json.loads((dump / "dump.json").read_text())
    data = document["data"]
    path = {"type": "str", "value": str(tmp_path / "written")}
    data["Torch.save.0.forward"] = {**data["Functional.gelu.0.forward"]}
    data["Torch.save.0.forward"]["input_args"] = [*data["Functional.gelu.0.forward"]["input_args"], path]
    (dump / "dump.json").write_text(json.dumps(document))
    (dump / "dump_tensor_data" / "Torch.addmm.0.forward.input.0.pt").unlink()
    (tmp_path / "config.json").write_text('{"task": "run_ut", "run_ut": {"black_list": ["GELU", "tanhh"]}}')
    done = cli("acc_check", "-api_info", dump, "-config", "config.json", "-n", "1", "--check", status=1)
    skipped = {name: row[2] for name, row in rows_of(tmp_path).items() if row[0] == "SKIP"}
    assert skipped.keys() == {"Torch.save.0", "Torch.addmm.0", "Functional.gelu.0"}
    assert "no reference" in skipped["Torch.save.0"] and not (tmp_path / "written").exists()
    assert "the file is missing" in skipped["Torch.addmm.0"]
    assert "Skipped: 3" in done.stdout and "inconclusive" in done.stdout
    doubts = done.stdout.partition("Doubts:")[2]
    assert "Torch.save.0" in doubts and "Torch.addmm.0" in doubts and "gelu" not in doubts
    assert "Did you mean 'tanh'?" in done.stderr


def test_a_call_that_only_the_trusted_device_ran_is_a_doubt(checked, cli, tmp_path):
    whole = next(checked[0].glob("step0/rank0/*details*"))
    lines = whole.read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "cut.csv").write_text("".join(line for line in lines if "tanh.0.backward" not in line), "utf-8")
    cli("api_precision_compare", "-npu", whole, "-gpu", whole, "--check")
    done = cli("api_precision_compare", "-npu", "cut.csv", "-gpu", whole, "--check", status=1)
    assert "Torch.tanh.0" in done.stdout.partition("Doubts:")[2]
