import pytest
import torch

import requant
from tests.support.programs import results, saved
from tests.support.small_models import draws, linear, module, sqnr


@pytest.mark.parametrize("target", ["ethos-u55-128", "htp-sm8650"])
def test_a_program_with_free_axes_takes_the_samples_shapes(target, tmp_path):
    model = module(lambda self, x: self.fc(x).reshape(x.shape[0], -1) / x.shape[1], fc=linear())
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("time", max=9)}
    program = torch.export.export(model, (torch.zeros(2, 3, 6),), dynamic_shapes=(free,))
    samples = draws(8, 1, 5, 6)
    compiled, manifest = saved(tmp_path, program, samples, target)
    assert manifest["inputs"][0]["shape"] == [1, 5, 6]
    assert sqnr(results(model, samples), results(compiled, samples)) > 30
    with pytest.raises(requant.Error, match="cannot run"):
        compiled(torch.zeros(1, 4, 6))
    for wrong in (samples + draws(1, 1, 7, 6), draws(2, 1, 10, 6)):
        with pytest.raises(requant.Error):
            requant.compile(program, wrong, target, effort="fast")
