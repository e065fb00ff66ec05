import random
import string

import pytest

from msprobe_core.io.free_text import conceal, conceal_key, conceal_values, digest, is_digest, same_text

SETTINGS = """gelu_new gelu_pytorch_tanh bfloat16 torch.float8_e4m3fn mean 1e-4 -0.08838834764 4096 151936 1000000 O2
cuda:0 flash_attention_2 RMSNorm AdamW nearest-exact q_proj,k_proj,v_proj,o_proj bhqd,bhkd->bhqk ...ij,...jk ij,jk
True 2.7.1 w8a8 expandable_segments:True""".split()
SECRETS = """S3CRET01 hunter2 swordfish adam123 a1b2c3 123456 13800138000 555-123-4567 10.0.0.1 /data/alice 你好
hf_abcdefghijklmnopqrstuvwxyz https://user:pw@example.org/a alice@example.org hello,world""".split()


@pytest.mark.parametrize("text", [*SETTINGS, "", "0.9 0.95", "[0.9, 0.95]", "b (h d) n -> b h n d"])
def test_a_setting_stays_in_clear(text):
    assert conceal(text) == text


@pytest.mark.parametrize("text", [*SECRETS, "The mean of all values", "4111 1111 1111 1111", "\ud800", "mean " * 99])
def test_free_text_becomes_a_digest_that_can_be_compared(text):
    hidden = conceal(text)
    assert is_digest(hidden)
    assert conceal(hidden) == conceal_key(text) == hidden
    assert same_text(text, hidden)
    assert not same_text(text + ".", hidden)


def test_the_digest_is_the_same_in_every_release():
    assert digest("hunter2") == "<text:7428855efc89>"


def test_random_passwords_are_no_settings():
    draw = random.Random(0)
    for _ in range(200):
        password = "".join(draw.choices(string.ascii_letters + string.digits, k=draw.randint(6, 40)))
        assert is_digest(conceal(password)), password


def test_keys_that_are_names_stay():
    assert conceal_key("my_side_output") == "my_side_output"
    assert conceal_values({"hf_token": ["hunter2", 3, None, "sum"]}) == {
        "hf_token": [digest("hunter2"), 3, None, "sum"]
    }
