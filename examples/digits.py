"""scikit-learn's 1,797 handwritten digits, split the same way for every example."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

TEST_IMAGES = 500


class Digits(NamedTuple):
    images: Tensor  # [N, 1, 8, 8], from 0 to 1
    labels: Tensor

    def batches(self, size: int, seed: int) -> Iterator["Digits"]:
        """Full batches without end, shuffled anew for each epoch."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            order = torch.randperm(len(self.labels), generator=generator)
            for rows in order.unfold(0, size, size):
                yield Digits(self.images[rows], self.labels[rows])

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        """Leaves the model in `eval()` mode."""
        return float((model.eval()(self.images).argmax(1) == self.labels).double().mean())


def train_and_test(dtype: torch.dtype = torch.float32) -> tuple[Digits, Digits]:
    pixels, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=dtype).view(-1, 1, 8, 8), torch.tensor(labels)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, test = order[TEST_IMAGES:], order[:TEST_IMAGES]
    return Digits(images[train], labels[train]), Digits(images[test], labels[test])


def learn(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Digits) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model.train()(batch.images), batch.labels).backward()
    optimizer.step()
