"""Networks with labelled real data, and the ways in which their running statistics go stale."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from benchmarks.models.footage import SUBJECTS, classes_of
from examples.photos import as_batch, pretrained, read_photos

Labelled = tuple[Tensor, Tensor]

BATCH = 32
_SIDE = 160  # of the photos. Every other size counts as another resolution


@dataclass
class Task:
    """A healthy model. Its score is in points: accuracy, mean IoU or R², times 100."""

    name: str
    model: nn.Module
    training: Labelled
    inputs: Tensor  # clean and varied, to recalibrate on
    tests: Labelled
    loss: Callable[[Tensor, Tensor], Tensor]
    points: Callable[[Tensor, Tensor], float]
    narrow: dict[str, Tensor]  # inputs that do not stand for the tests
    resized: Callable[[], Iterator[tuple[str, Tensor, Labelled]]] = lambda: iter(())
    rate: float = 3e-3  # of learning, when it is tuned further
    steps: int = 150

    @torch.no_grad()
    def score(self, model: nn.Module, tests: Labelled | None = None) -> float:
        inputs, labels = tests or self.tests
        return self.points(torch.cat([model.eval()(batch) for batch in inputs.split(BATCH)]), labels)

    def train(self, model: nn.Module, steps: int, rate: float) -> Iterator[None]:
        """Train in the mode that the model is in, and yield after each step."""
        optimizer, (inputs, labels) = torch.optim.Adam(model.parameters(), rate), self.training
        for _ in range(steps):
            rows = torch.randperm(len(inputs))[:BATCH]
            optimizer.zero_grad()
            self.loss(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            yield

    def trained(self, steps: int) -> "Task":
        for rate in (1e-2, 1e-3):
            [*self.train(self.model.train(), steps // 2, rate)]
        self.model.eval()
        return self


def accuracy(outputs: Tensor, labels: Tensor) -> float:
    return 100 * float((outputs.argmax(1) == labels).float().mean())


def mean_iou(outputs: Tensor, labels: Tensor) -> float:
    guessed, true = (functional.one_hot(x.flatten(), outputs.shape[1]).bool() for x in (outputs.argmax(1), labels))
    return 100 * float(((guessed & true).sum(0) / (guessed | true).sum(0)).nanmean())


def explained_variance(outputs: Tensor, labels: Tensor) -> float:
    return 100 * max(1 - float((outputs - labels).square().mean() / labels.var()), 0)


def classifier(name: str, folder: Path) -> Task:
    """Return one of timm's models, with one photo of each ImageNet class."""
    photos, (training, unlabelled, tests) = (
        as_batch(read_photos(folder, _SIDE)),
        torch.randperm(1000).split([616, 128, 256]),
    )

    def resized() -> Iterator[tuple[str, Tensor, Labelled]]:
        for side in (64, 96, 224):
            others = as_batch(read_photos(folder, side))
            yield f"at {side} px", others[unlabelled], (others[tests], tests)

    narrow = {subject: photos[classes_of(subject)[:128]] for subject in SUBJECTS}
    return Task(
        name.removeprefix("timm/"),
        pretrained(name),
        (photos[training], training),
        photos[unlabelled],
        (photos[tests], tests),
        functional.cross_entropy,
        accuracy,
        narrow,
        resized,
        rate=3e-4,
        steps=8,
    )


def digit_classifier() -> Task:
    images, digits = _digits()
    model = nn.Sequential(*_block(1, 16), *_block(16, 32), nn.MaxPool2d(2), *_block(32, 32), nn.AdaptiveAvgPool2d(1))
    model.extend([nn.Flatten(), nn.Linear(32, 10)])
    return _small("digits", model, images, digits, digits, functional.cross_entropy, accuracy).trained(400)


def segmenter(folder: Path) -> Task:
    """Return a network that marks each digit's ink, with its class, on a photo."""
    images, digits = _digits()
    ink = functional.interpolate(images, scale_factor=2, mode="bilinear")
    photos = as_batch(read_photos(folder, 16))[torch.randint(1000, [len(ink)])]
    masks = (ink[:, 0] > 0.4) * (digits[:, None, None] + 1)
    model = nn.Sequential(*_block(3, 16), *_block(16, 24, stride=2), *_block(24, 24, dilation=2))
    model.extend([*_block(24, 24, dilation=3), nn.Upsample(scale_factor=2), *_block(24, 16), nn.Conv2d(16, 11, 1)])
    scenes = photos / 2 + 3 * ink
    return _small("segmenter", model, scenes, masks, digits, functional.cross_entropy, mean_iou).trained(800)


def regressor(features: Tensor, target: Tensor) -> Task:
    """Return a network that predicts one column of a table from the others."""
    features, target = ((x - x.mean(0)) / x.std(0) for x in (features, target[:, None]))
    model = nn.Sequential()
    for width in (features.shape[1], 64, 64):
        model.extend([nn.Linear(width, 64), nn.BatchNorm1d(64), nn.ReLU()])
    model.append(nn.Linear(64, 1))
    tenths = target[:, 0].argsort().argsort() * 10 // len(target)
    return _small("regressor", model, features, target, tenths, functional.mse_loss, explained_variance).trained(2000)


def _digits() -> Labelled:
    digits = load_digits()
    return torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)


def _block(before: int, after: int, stride: int = 1, dilation: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, 3, stride, dilation, dilation), nn.BatchNorm2d(after), nn.ReLU()]


def _small(
    name: str,
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    groups: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    points: Callable[[Tensor, Tensor], float],
) -> Task:
    """The narrow sets have one, two or five of the ten `groups`."""
    order = torch.randperm(len(inputs))
    tests, training = order[: len(order) // 3], order[len(order) // 3 :]
    chosen = {"one group": [3], "the last group": [9], "two groups": [0, 1], "five groups": [5, 6, 7, 8, 9]}
    narrow = {key: inputs[training[torch.isin(groups[training], torch.tensor(x))][:512]] for key, x in chosen.items()}
    known = inputs[training], labels[training]
    return Task(name, model, known, inputs[training[:512]], (inputs[tests], labels[tests]), loss, points, narrow)


def _weighted(model: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)][:-1]


def _batchnorms(model: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]


def _pruned(share: float, task: Task, model: nn.Module) -> None:
    for module in _weighted(model):
        prune.remove(prune.l1_unstructured(module, "weight", share), "weight")


def _quantized(bits: int, task: Task, model: nn.Module) -> None:
    for weight in (module.weight.data for module in _weighted(model)):
        step = weight.abs().amax([*range(1, weight.ndim)], keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
        weight.div_(step).round_().mul_(step)


def _averaged(task: Task, model: nn.Module) -> None:
    """Stochastic weight averaging, without `update_bn`."""
    averaged = AveragedModel(model)
    for _ in task.train(model.train(), task.steps, 2 * task.rate):
        averaged.update_parameters(model)
    for weight, average in zip(model.parameters(), averaged.parameters(), strict=True):
        weight.data.copy_(average)


@torch.no_grad()
def _warmed_up(batches: int, task: Task, model: nn.Module) -> None:
    for _ in range(batches):
        model.train()(torch.zeros_like(task.inputs[:2]))


def _lagging(steps: int, task: Task, model: nn.Module) -> None:
    """Leave the statistics where so many steps with a momentum of 0.01 would have taken them from 0 and 1."""
    for state in (module.state_dict() for module in _batchnorms(model)):
        state["running_mean"].mul_(1 - 0.99**steps)
        state["running_var"].mul_(1 - 0.99**steps).add_(0.99**steps)


def _tuned(in_train_mode: bool, task: Task, model: nn.Module) -> None:
    """Fine-tune with frozen statistics. In eval mode the weights come to depend on them, and fresh ones do harm."""
    for module in _batchnorms(model):
        module.momentum = 0
    [*task.train(model.train(in_train_mode), task.steps, task.rate if in_train_mode else task.rate / 10)]


SPOILERS: dict[str, Callable[[Task, nn.Module], None]] = {
    "30% pruned": partial(_pruned, 0.3),
    "50% pruned": partial(_pruned, 0.5),
    "5-bit weights": partial(_quantized, 5),
    "4-bit weights": partial(_quantized, 4),
    "3-bit weights": partial(_quantized, 3),
    "averaged weights": _averaged,
    "2 blank batches": partial(_warmed_up, 2),
    "5 blank batches": partial(_warmed_up, 5),
    "20 blank batches": partial(_warmed_up, 20),
    "momentum 0.01, 100 steps": partial(_lagging, 100),
    "momentum 0.01, 300 steps": partial(_lagging, 300),
    "tuned with momentum 0": partial(_tuned, True),
    "tuned in eval mode": partial(_tuned, False),
}


@dataclass
class Case:
    name: str
    is_healthy: bool
    model: nn.Module
    inputs: Tensor
    tests: Labelled


def cases(task: Task) -> Iterator[Case]:
    """Yield a copy of the model for each way to spoil it, and for each set of inputs that could mislead."""
    sets = {"as trained": task.inputs, **{f"{count} inputs": task.inputs[:count] for count in (8, 32)}, **task.narrow}
    for name, inputs in sets.items():
        yield Case(name, True, copy.deepcopy(task.model), inputs, task.tests)
    for name, inputs, tests in task.resized():
        yield Case(name, True, copy.deepcopy(task.model), inputs, tests)
    for name, spoil in SPOILERS.items():
        model = copy.deepcopy(task.model)
        spoil(task, model)
        yield Case(name, False, model.eval(), task.inputs, task.tests)
