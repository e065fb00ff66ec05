import pytest


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Each test records the folders `golden` and `target` in the current one."""
    monkeypatch.chdir(tmp_path)
