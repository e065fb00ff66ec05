"""The real DeepSpeed, Megatron Core and FSDP2 on two gloo ranks."""

from pathlib import Path


def test_recording_and_monitoring_under_each(python):
    done = python(Path(__file__).with_name("scenarios.py"), timeout=600)
    assert done.stdout.count("passed ") == 2 * 22
    assert "msprobe:" not in done.stderr
