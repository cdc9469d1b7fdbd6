import pytest

import requant
from tests.support.small_models import cnn, draws


def test_a_format_that_the_target_lacks_is_refused_before_anything_is_written(tmp_path):
    compiled = requant.compile(cnn(), draws(2, 1, 3, 8, 8), "cpu", precision="a8w8", effort="fast")
    with pytest.raises(requant.Error, match="The formats are pte, tflite, c"):
        compiled.save(tmp_path / "program", ["onnx"])
    with pytest.raises(requant.Error, match="this program is for cpu"):
        compiled.save(tmp_path / "program", ["c"])
    assert not list(tmp_path.iterdir())
