def test_on_the_npu_double(python):
    assert len(python("-m", "tests.pytorch.on_npu_double").stdout.split()) == 17


def test_calls_on_autograds_own_thread_keep_their_parent_and_source(python, tmp_path):
    python("-m", "tests.pytorch.on_autograd_thread", str(tmp_path))
