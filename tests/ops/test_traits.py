import pytest

from msprobe_core.ops import traits
from msprobe_core.ops.names import kernel_name, normal_name
from msprobe_core.ops.traits import Trait, traits_of


@pytest.mark.parametrize("op", ["layer_norm", "LayerNorm", "norm.LayerNorm", "FSDPLayerNorm"])
def test_every_spelling_has_the_same_traits(op):
    assert traits_of(op) == Trait.NORMALISING | Trait.CENTRING


def test_variants_share_a_kernel_but_not_a_name():
    variants = ["div_", "__rtruediv__", "_foreach_div_"]
    assert {kernel_name(op) for op in variants} == {"div"}
    assert [normal_name(op) for op in variants] == ["div", "rtruediv", "foreachdiv"]


def test_a_resized_tensor_keeps_its_values():
    assert traits_of("new_empty") == Trait.UNINITIALISED | Trait.ALLOCATING
    assert traits_of("resize_") == Trait.ALLOCATING


def test_every_name_in_the_table_can_match():
    assert [name for _, names in traits._TABLE for name in names.split() if name != normal_name(name)] == []
