"""Small models of four other families, with random weights, on Ethos-U55: wholly on the NPU, and at 25 dB."""

import click
import torch
from torch import nn

from benchmarks import harness, measures
from benchmarks.chips import U55
from benchmarks.harness import Figure
from benchmarks.subjects import Subject


def block(before, after, stride=1, activation=nn.ReLU):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), activation())


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.outer, self.middle, self.inner = block(3, 8), block(8, 16), block(16, 32)
        self.up, self.join_middle = nn.ConvTranspose2d(32, 16, 2, 2), block(32, 16)
        self.join_outer, self.head = block(24, 8), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        outer = self.outer(x)
        middle = self.middle(nn.functional.max_pool2d(outer, 2))
        inner = self.inner(nn.functional.max_pool2d(middle, 2))
        x = self.join_middle(torch.cat([middle, self.up(inner)], 1))
        x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.join_outer(torch.cat([outer, x], 1)))


class Detector(nn.Module):
    """Its one output joins boxes, in pixels, and scores, from 0 to 1."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(*(block(a, b, 2, nn.SiLU) for a, b in [(3, 8), (8, 16), (16, 16)]))
        self.coarse, self.neck = block(16, 32, 2, nn.SiLU), block(48, 32, 1, nn.SiLU)
        self.head = nn.Conv2d(32, 4 + 3, 1)
        self.register_buffer("centres", torch.cartesian_prod(torch.arange(8), torch.arange(8)).T[None] + 0.5)

    def forward(self, x):
        fine = self.fine(x)
        coarse = nn.functional.interpolate(self.coarse(fine), scale_factor=2)
        offsets, sizes, scores = (
            self.head(self.neck(torch.cat([fine, coarse], 1))).flatten(2).sigmoid().split([2, 2, 3], 1)
        )
        return torch.cat([(offsets * 2 - 1 + self.centres) * 8, (sizes * 2) ** 2 * 16, scores], 1)


class Suppressor(nn.Module):
    """Scales each band of one frame of a spectrum. The evaluation samples are 100 steps of one stream."""

    def __init__(self):
        super().__init__()
        self.gru, self.gains = nn.GRU(40, 48, batch_first=True), nn.Linear(48, 40)
        self.register_buffer("hidden", torch.zeros(1, 1, 48))

    def forward(self, bands):
        features, hidden = self.gru(bands, self.hidden)
        self.hidden.copy_(hidden)
        return bands * self.gains(features).sigmoid()


MODELS = {
    "encoder": (encoder, (1, 16, 32)),
    "unet": (UNet, (1, 3, 32, 32)),
    "detector": (Detector, (1, 3, 64, 64)),
    "suppressor": (Suppressor, (1, 1, 40)),
}


def subject_of(name):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model, samples = make(), [(torch.randn(shape),) for _ in range(228)]
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        with torch.no_grad():  # Untrained, a batch norm would let the signal fade from layer to layer.
            for sample in samples[:64]:
                model(*sample)
    return Subject(name, model.eval(), samples[:128], samples[128:])


@click.command(help=__doc__)
@harness.choices("model", MODELS)
@harness.choices("precision", ["a8w8", "a16w8"])
@harness.outputs
def main(models, precisions, json_file, markdown_file):
    def measure_at(precision):
        def measure(subject):
            program = subject.program(**U55.options, precision=precision)
            yield measures.off_npu(program, U55)
            yield Figure(f"cycles, {precision}", program.estimate(U55).cycles)
            yield Figure(f"SQNR, {precision}, dB", measures.worst_sqnr(program), at_least=25)
            yield measures.identity(program, precision, samples=3)

        return measure

    rows = harness.measure_all(map(subject_of, models), {name: measure_at(name) for name in precisions}, precisions)
    harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
