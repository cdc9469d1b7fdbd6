"""What the examples share: a small CNN, trained on scikit-learn's handwritten digits."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


@dataclass
class Digits:
    model: nn.Module
    calibration: list[torch.Tensor]
    evaluation: list[torch.Tensor]
    labels: torch.Tensor

    @torch.no_grad()
    def accuracy(self, model):
        decisions = torch.cat([model(image).argmax(1) for image in self.evaluation])
        return (decisions == self.labels).float().mean().item()

    def compare(self, compiled):
        print(f"Accuracy on {len(self.labels)} held-out digits")
        print(f"  float model      {self.accuracy(self.model):.2%}")
        print(f"  integer program  {self.accuracy(compiled):.2%}")


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


def trained():
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    images, test_images, labels, test_labels = train_test_split(images, labels, random_state=0)
    model = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(8):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return Digits(model.eval(), list(images[:128].split(1)), list(test_images.split(1)), test_labels)
