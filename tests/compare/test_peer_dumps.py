import pytest

from msprobe import compare


@pytest.mark.parametrize(
    ("sample", "rank"),
    [
        ("1.2.2/torch_tensor_mix", 0),
        ("8.3.2/torch_tensor_mix", 0),
        ("26.2.0/torch_tensor_mix", 0),
        ("26.2.0/torch_md5_mix", 0),
        ("26.2.0/torch_statistics_L1", 0),
        ("26.2.0/mindspore_tensor_mix", 0),
        ("26.2.0/torch_gloo_2rank", 1),
    ],
)
def test_the_norm_is_the_only_cause(peer_samples, sample, rank):
    result = compare(peer_samples / sample / "target", peer_samples / sample / "golden")
    assert [(cause.module, cause.phase, cause.rank) for cause in result.causes] == [("norm", "forward", rank)]


def test_a_saved_variable_is_blamed_before_the_gradients(peer_samples):
    sample = peer_samples / "26.2.0" / "torch_debug"
    assert [cause.record for cause in compare(sample / "target", sample / "golden").causes] == ["norm_io.0.debug"]


@pytest.mark.parametrize("other", ["1.2.2/torch_tensor_mix", "26.2.0/mindspore_tensor_mix", "26.2.0/torch_md5_mix"])
def test_releases_and_frameworks_compare_with_each_other(peer_samples, other):
    golden = peer_samples / "26.2.0" / "torch_tensor_mix" / "golden"
    assert compare(peer_samples / other / "golden", golden).verdict in ("identical", "close")
    assert compare(peer_samples / other / "target", golden).causes[0].module == "norm"
