"""What taking a camera's raw pixels costs on Ethos-U55, with ImageNet's mean and std for each channel.

Cycles are Vela's estimates. The MLPerf Tiny models take other units, so they are not scored.
"""

import inspect

import requant
from benchmarks import measures
from benchmarks.chips import U55
from benchmarks.cnns import TINY_CNNS
from benchmarks.harness import Figure
from benchmarks.subjects import benchmark

CAMERA = requant.Input("uint8", mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


def raw_pixels(subject):
    name = next(iter(inspect.signature(subject.model.forward).parameters))
    settings = {**U55.options, "precision": "a8w8", "channels_last": True}
    plain, raw = subject.program(**settings), subject.program(**settings, inputs={name: CAMERA})
    if subject.name not in TINY_CNNS:
        usual, title = measures.worst_sqnr(plain), f"SQNR from raw pixels on {len(subject.evaluation)} samples, dB"
        yield Figure(title, measures.worst_sqnr(raw), at_least=usual - 1, baseline=usual, baseline_name="normalized")
    yield Figure.against(
        "cycles from raw pixels", raw.estimate(U55).cycles, plain.estimate(U55).cycles, "normalized", None
    )
    yield measures.identity(raw, U55.name, samples=1)


main = benchmark(__doc__, ["mobilenet_v1", "resnet8", "resnet18"], {"raw_pixels": raw_pixels})

if __name__ == "__main__":
    main()
