import pytest

from requant.cli.options import pinned_input


@pytest.mark.parametrize("name", ["x", "serving_default_x:0", "onnx::Conv_0"])
@pytest.mark.parametrize("fields", [":uint8,std=2", ":dtype=uint8,std=2", ":std=2,dtype=uint8"])
def test_a_pinned_input_may_have_colons_in_its_name(name, fields):
    assert pinned_input(name + fields) == (name, {"dtype": "uint8", "std": 2})
