def test_on_the_npu_double(python):
    assert len(python("-m", "tests.pytorch.on_npu_double").stdout.split()) == 16
