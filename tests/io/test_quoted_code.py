import pytest

from msprobe_core.io.portable_paths import portable_path, same_place, with_portable_paths
from msprobe_core.io.quoted_code import conceal_code


@pytest.mark.parametrize(
    "line",
    [
        "y = x[:9223372036854775807] * 0.7978845608028654 + 1_000_000_000",
        'y = F.pad(x, (1, 1), mode="reflect") + torch.einsum("bij,bjk->bik", a, b)',
        'loss = model(**{"pixels": batch["frames"]}).get("aux_head")',
        "x = x.view(2, 128, 12, 64, 1).permute([0, 2, 1, 3, 4])",
    ],
)
def test_ordinary_code_is_quoted_whole(line):
    assert conceal_code(line) == line


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        ('model(x, token="swordfish")', 'model(x, token="...")'),
        (r"ask('it\'s # private', f'{user}:pw')", "ask('...', f'...')"),
        ('ask("""Dear Alice,', 'ask("""...'),
        ("model(x)  # password: swordfish", "model(x)"),
        ("model(x, '#a b c d')  # Margaret's ill", "model(x, '...')"),
        ("model(x, account=4111222233334444)", "model(x, account=...)"),
        ("model(tensor([[15496, 11, 995, 0, 13]]))", "model(tensor([[...]]))"),
    ],
)
def test_free_text_is_left_out_of_a_line(line, quoted):
    assert conceal_code(line) == quoted


def test_a_path_names_no_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert portable_path(tmp_path / "models" / "net.py") == "models/net.py"
    assert portable_path(tmp_path / ".venv/lib/site-packages/peft/lora.py") == "peft/lora.py"
    assert portable_path("/home/alice/work/shared/net.py") == "shared/net.py"
    assert portable_path("/home/alice/net.py") == "net.py"
    assert portable_path("<string>") == "<string>"
    assert (
        with_portable_paths(f"Cannot read {tmp_path}/a/dump.json: 1/2 is lost")
        == "Cannot read a/dump.json: 1/2 is lost"
    )
    monkeypatch.chdir("/")
    assert portable_path("/home/alice/work/net.py") == "work/net.py"
    assert same_place("/home/alice/work/net.py:3", "work/net.py:3")
    assert not same_place("/home/alice/work/subnet.py:3", "net.py:3")
