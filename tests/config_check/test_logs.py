import csv
import json
import pprint

import pytest

from msprobe_core.cli import main
from msprobe_core.io.free_text import digest


def verl(lr, shuffle=False, prefix="\x1b[36m(TaskRunner pid=12)\x1b[0m ", **more):
    actor = {"optim": {"lr": lr}, "shuffle": shuffle, "profiler": {"on": lr}, "sizes": list(range(-1, 40))}
    settings = {"actor_rollout_ref": {"actor": actor, "path": "/a b" * 40}, "trainer": more}
    lines = [prefix + line for line in pprint.pformat(settings).splitlines()]
    lines[2:2] = ["(Worker pid=7)  'noise': {", prefix + "loading {}"]
    return "\n".join(["{'actor_rollout_ref': {'earlier': 1}}", *lines, prefix + "{'step': 1}"])


def slime(lr):
    lines = ["------ arguments ------", f"  lr ........ {lr}", "  bf16 ... True", f"  profile_step_end .. {lr}"]
    return "\n".join(f"(Actor pid=3) {line}" for line in [*lines, "------ end of arguments ------"])


@pytest.fixture
def run(tmp_path, capsys):
    def call(flag, *texts, status=1):
        paths = [tmp_path / f"{index}.{'yaml' if text.startswith('#') else 'log'}" for index, text in enumerate(texts)]
        for path, text in zip(paths, texts):
            path.write_text(text)
        assert main(["config_check", flag, *map(str, paths), "-o", str(tmp_path / "out"), "--check"]) == status
        if status == 2:
            return capsys.readouterr().err
        (table,) = (tmp_path / "out").glob("*.csv")
        return {key: rest for key, *rest in list(csv.reader(table.read_text("utf-8-sig").splitlines()))[1:]}

    return call


@pytest.mark.parametrize("prefix", ["", "(TaskRunner pid=12, ip=127.0.0.1) "])
def test_verl(run, tmp_path, prefix):
    rows = run("-vc", verl(1e-6, prefix=prefix, epochs="2", hf_token="abc"), verl(2e-6, epochs=2, hf_token="abc"))
    assert {key: row for key, row in rows.items() if row[2] != "是"} == {
        "actor_rollout_ref/actor/optim/lr": ["1e-06", "2e-06", "否"]
    }
    saved = json.loads((tmp_path / "out/NPU_config.json").read_text())
    assert saved["actor_rollout_ref"]["path"] == digest("/a b" * 40) and saved["trainer"]["hf_token"] == digest("abc")


@pytest.mark.parametrize("glued", ["{}(WorkerDict_0:0 WorkerDict pid=65) Loading 'x', {{", "Loading: 3%|{}"])
def test_ray_glues_the_lines_of_two_workers(run, glued):
    lines = verl(2e-6, limit=float("inf")).split("\n")
    log = "\n".join(glued.format(line) if "'lr'" in line or "'trainer'" in line else line for line in lines)
    rows = run("-vc", verl(1e-6, limit=float("inf")), log)
    assert [key for key, row in rows.items() if row[2] != "是"] == ["actor_rollout_ref/actor/optim/lr"]


def test_the_variables_that_ray_gives_its_workers_are_compared(run):
    def log(nz, cpus):
        ray_init = {"num_cpus": cpus, "runtime_env": {"env_vars": {"VLLM_ASCEND_ENABLE_NZ": nz}}}
        return pprint.pformat({"actor_rollout_ref": {"lr": 1}, "ray_kwargs": {"ray_init": ray_init}})

    run("-vc", log("0", 8), log("0", 16), status=0)
    rows = run("-vc", log("0", 8), log("1", 8))
    assert rows["ray_kwargs/ray_init/runtime_env/env_vars/VLLM_ASCEND_ENABLE_NZ"] == ["'0'", "'1'", "否"]


@pytest.mark.parametrize("length", [46, 47, 48, 60])
def test_megatron_prints_a_long_name_with_few_dots(run, length):
    name = ("overlap_" * 8)[: length - 1] + "x"
    logs = [slime(1).replace("bf16 ... True", f"{name} {'.' * (48 - length)} {value}") for value in (1, 2)]
    assert run("-sc", *logs)[name] == ["1", "2", "否"]


def test_slime(run):
    assert run("-sc", slime("1e-4"), slime("0.0001"), status=0) == {
        "bf16": ["True", "True", "是"],
        "lr": ["0.0001", "0.0001", "是"],
    }
    assert run("-sc", slime(1), slime(-2))["lr"] == ["1", "-2", "否"]


def test_rules(run):
    assert run("-vv", verl(1), status=0)["data/shuffle"] == ["False", "NA", "NA"]
    assert run("-vv", verl(1, shuffle=True))["actor_rollout_ref/actor/shuffle"] == ["False", "True", "否"]
    assert run("-vv", "# rules\ntrainer:\n  epochs: 3", verl(1, epochs=2)) == {"trainer/epochs": ["3", "2", "否"]}
    assert run("-vv", "# rules\ntrainer: {epochs: 2, misspelt: 1}", verl(1, epochs=2))["trainer/misspelt"][2] == "NA"
    assert "none of the settings" in run("-vv", "# rules\nepoch: 3", verl(1), status=2)


def test_a_foreign_or_cut_log_is_named(run):
    assert "0.log has no line with" in run("-vc", slime(1), verl(1), status=2)
    assert "1.log: the settings" in run("-vc", verl(1), verl(1)[:900], status=2)
    assert "1.log has no whole list" in run("-sc", slime(1), slime(1)[:-30], status=2)
