import json

import pytest


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path / "out"))
    return tmp_path / "out"


@pytest.fixture
def trainer_class():
    from msprobe.pytorch import TrainerMon

    return TrainerMon


@pytest.fixture
def configure(tmp_path, out, trainer_class):
    """Make a monitor from a configuration. It is closed when the test ends."""
    monitors = []

    def create(config, **options):
        (tmp_path / "monitor.json").write_text(json.dumps({"ndigits": 20, **config}))
        monitors.append(trainer_class(tmp_path / "monitor.json", **options))
        return monitors[-1]

    yield create
    for monitor in monitors:
        monitor.close()


@pytest.fixture
def watch(configure):
    def start(config, *args, **options):
        monitor = configure(config)
        monitor.set_monitor(*args, **options)
        return monitor

    return start
