"""Train a small CNN on scikit-learn's handwritten digits, and compile it for an Ethos-U55."""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import requant


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


def train(images, labels):
    model = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(8):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, images, labels):
    decisions = torch.cat([model(image).argmax(1) for image in images.split(1)])
    return (decisions == labels).float().mean().item()


def main(folder="out/digits"):
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    train_images, test_images, train_labels, test_labels = train_test_split(images, labels, random_state=0)
    model = train(train_images, train_labels)

    calibration, evaluation = list(train_images[:128].split(1)), list(test_images.split(1))
    compiled = requant.compile(model, calibration, target="ethos-u55-128", evaluation=evaluation)
    compiled.save(folder)

    print(compiled.report)
    print(f"Accuracy on {len(test_images)} held-out digits")
    print(f"  float model      {accuracy(model, test_images, test_labels):.2%}")
    print(f"  integer program  {accuracy(compiled, test_images, test_labels):.2%}")
    print(f"Saved in {folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
