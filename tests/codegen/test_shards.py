import pytest
import torch

import requant
from tests.support.programs import encoder, identical, residual_net, saved, sentences
from tests.support.small_models import detector_with_memory, draws, linear, mlp, module

HTP = "htp-sm8650"


def cut_and_whole(folder, model, samples, target, shards, **options):
    whole, _ = saved(folder / "whole", model, samples, target, **options)
    cut, manifest = saved(folder / "cut", model, samples, target, shards=shards, **options)
    assert [graph["device"] for graph in manifest["graphs"]] == ["npu"] * shards
    assert identical(whole, cut, samples)
    written = {port["name"]: port for graph in manifest["graphs"] for port in graph["outputs"]}
    crossing = [port for graph in manifest["graphs"] for port in graph["inputs"] if port["name"] in written]
    assert len(crossing) >= shards - 1
    assert all(port == written[port["name"]] and not port["dtype"].startswith("float") for port in crossing)
    return cut, crossing


@pytest.mark.parametrize("target", ["tosa", "ethos-u55-128", HTP])
def test_a_residual_network_is_cut_between_its_blocks(target, tmp_path):
    cut, crossing = cut_and_whole(tmp_path, residual_net(6), draws(4, 1, 4, 6, 6), target, 3)
    assert [port["shape"] for port in crossing] == [[1, 4, 6, 6]] * 2
    graphs = cut._manifest.graphs
    assert [graph.operators.get("CONV2D") or graph.operators["Conv"] for graph in graphs] == [4, 4, 4]
    if target.startswith("ethos"):
        report = cut.report
        assert report.cycles == sum(graph.cycles for graph in report.graphs) > 0
        assert report.flash_bytes == sum(graph.flash_bytes for graph in report.graphs) > 0


@pytest.mark.parametrize(("target", "precision"), [("ethos-u85-256", "a8w8"), (HTP, "a16w8")])
def test_a_transformer_shares_its_mask_between_shards(target, precision, tmp_path):
    cut_and_whole(tmp_path, encoder(), sentences(4), target, 3, precision=precision)


@pytest.mark.parametrize("target", ["tosa", HTP])
def test_state_carries_over_in_shards(target, tmp_path):
    cut_and_whole(tmp_path, detector_with_memory(), draws(8, 1, 6), target, 3)


@pytest.mark.parametrize("target", ["ethos-u55-128", HTP])
def test_constants_inputs_and_cut_tensors_may_be_outputs(target, tmp_path):
    def forward(self, x, unused):
        return self.second(y := self.first(x)), y, x, self.anchors

    model = module(forward, first=linear(6, 6), second=linear(), anchors=torch.arange(4.0))
    cut_and_whole(tmp_path, model, [(x, x) for x in draws(8, 1, 6)], target, 2)


def test_more_shards_than_layers_are_refused():
    with pytest.raises(requant.Error, match="more than the 2 layers"):
        requant.compile(mlp(), draws(2, 1, 6), "tosa", shards=3, effort="fast")
