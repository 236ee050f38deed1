"""Trying repairs on a sample of inputs, and saying what was found."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from bn_client import InvalidInput
from bn_client.torch import variety
from bn_client.torch.batches import described
from bn_client.torch.diagnosis.channel_bugs import channel_repairs
from bn_client.torch.diagnosis.fit import Fit, measure
from bn_client.torch.diagnosis.image_bugs import IMAGENET_MEAN, IMAGENET_STD, ImageBugs, Numbers
from bn_client.torch.diagnosis.references import Past, Reference
from bn_client.torch.diagnosis.repair import Cause, Repair
from bn_client.torch.passes import Runner, Trial, order_of_running
from bn_client.torch.sample import Sample
from bn_client.torch.weights import own_weights

FEWEST_INPUTS = 16  # with fewer, their own noise cannot be told

_INPUTS_FOR_RANKING, _RANKED_SCALINGS = 8, 2
_MOSTLY_MENDED = 0.6  # a scaling that leaves this share of the score is kept while a second bug is looked for


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`.

    Attributes:
        cause: "channel_order", "rotation", "scaling", "frozen", "statistics" or "unknown". None if nothing is wrong.
        explanation: The finding in words.
        repair: A function that returns a fixed copy of a batch, or None.
    >>> found = diagnose(model, [images * 255], client, "cnn")
    >>> torch.allclose(found.repair(images * 255), images, atol=1e-5)
    True
    """

    cause: Cause | None
    explanation: str
    repair: Repair | None = None


class _Attempt(NamedTuple):
    repair: Repair
    fit: Fit


class Examination:
    """A sample of inputs, run through a model. Make it and use it within `not_traffic`."""

    def __init__(self, runner: Runner, reference: Reference, sample: Sample, trial: Trial | None = None) -> None:
        self._runner, self._reference, self._batches, self._trial = runner, reference, sample.batches, trial
        self._untried: list[str] = []
        with order_of_running(runner.model) as self._ran:
            moments = list(measure(runner, self._batches, trial).items())
        used = dict(moments[: math.ceil(reference.depth * len(moments))])
        self.fit, self._last = reference.fit(used), None if len(used) == len(moments) else list(used)[-1]
        self.inputs = sample.inputs
        if not self.inputs:
            raise InvalidInput(
                "invalid_value",
                f"no repair can be tried on a batch that is {described(self._batches[0])}. Each batch must hold its "
                "inputs as tensors with the same channels, and forward= can then say how to call the model",
            )
        self._layout = self.inputs[0].ndim, self.inputs[0].shape[1]

    def diagnosis(self, mean: Numbers, std: Numbers) -> Diagnosis:
        """Name the bug whose repair brings the statistics back. It takes at most eight more passes."""
        rows, reference = sum(map(len, self.inputs)), self._reference
        not_finite = sum(int((~x.isfinite()).flatten(1).any(1).sum()) for x in self.inputs)
        if not_finite:
            return Diagnosis("unknown", f"{not_finite} of {rows} inputs hold NaN or infinity; mend that first.")
        images = ImageBugs(self.inputs, *self._normalization(mean, std)) if self.inputs[0].ndim == 4 else None
        if variety.is_frozen(self.inputs):
            return Diagnosis("frozen", f"The {rows} inputs are one and the same: the source is frozen, or blank.")
        if self.fit.rows < FEWEST_INPUTS:
            raise InvalidInput(
                "batch_too_small", f"a diagnosis takes {FEWEST_INPUTS} inputs, and 64 are best; got {rows}"
            )
        if found := self._image_bug(images) if images else self._channel_bug():
            return Diagnosis(
                found.repair.cause,
                f"{found.repair.bug[0].upper()}{found.repair.bug[1:]}. Undoing that takes {rows} inputs from "
                f"{self.fit.score:.3g} σ to {found.fit.score:.3g} σ from {reference.name}.",
                found.repair,
            )
        if reference.is_usual(self.fit):
            return Diagnosis(None, f"The {rows} inputs are as usual: {self.fit.score:.3g} σ from {reference.name}.")
        if variety.is_blank(self.inputs):
            return Diagnosis("frozen", f"The {rows} inputs are blank, as under a cover or without light.")
        return Diagnosis("unknown", self._what_is_known(rows, images))

    def _normalization(self, mean: Numbers, std: Numbers) -> tuple[Numbers, Numbers]:
        """torchvision's detectors take pixels from 0 to 1, and normalize those themselves."""
        does_it_itself = any(hasattr(module, "image_mean") for module in self._ran.values())
        return (0, 1) if does_it_itself and mean is IMAGENET_MEAN and std is IMAGENET_STD else (mean, std)

    def _image_bug(self, images: ImageBugs) -> _Attempt | None:
        """Try the scalings, and then the rearrangements on top of the one that helped, since bugs come in pairs."""
        mends = self._reference.mends
        scaled = self._best(self._attempts([] if self._reference.is_usual(self.fit) else self._scalings(images)))
        is_scaled = scaled is not None and mends(scaled.fit, self.fit, by_scaling=True)
        if scaled and not (is_scaled or scaled.fit.score < _MOSTLY_MENDED * self.fit.score):
            scaled = None
        repairs = [scaled.repair.then(each) if scaled else each for each in images.rearrangements()]
        best = self._best(self._attempts(repairs))
        if best and mends(best.fit, (scaled or self).fit) and mends(best.fit, self.fit, by_scaling=scaled is not None):
            return best
        return scaled if is_scaled else None

    def _scalings(self, images: ImageBugs) -> list[Repair]:
        """One scene's values do not run from black to white, so there the first layer has to rank the scalings."""
        if not isinstance(self._reference, Past):
            return images.scalings()
        first, few = next(iter(self.fit.layers)), Sample(self._runner.form, _INPUTS_FOR_RANKING)
        for batch in self._batches:
            few.add(batch)

        def gap(repair: Repair) -> float:
            mended = map(replace(repair, layout=self._layout), few.batches)
            return self._reference.fit(measure(self._runner, mended, self._trial, first)).gap

        return sorted(images.possible_scalings(), key=gap)[:_RANKED_SCALINGS] or images.scalings()

    def _channel_bug(self) -> _Attempt | None:
        """Return the one repair that mends rows or signals. Of two that do, the wrong one would do harm."""
        if self._reference.is_usual(self.fit) or not self.inputs[0].is_floating_point():
            return None
        mends, (path, first) = self._reference.mends, next(iter(self.fit.layers.items()))
        before = list(self._ran.values())[: list(self._ran).index(path)]
        repairs = channel_repairs(self.inputs, [module for module in before if own_weights(module)], first)
        mending = [x for x in self._attempts(repairs) if mends(x.fit, self.fit, x.repair.cause == "scaling")]
        best = self._best(mending)
        return best if best and all(mends(best.fit, x.fit) for x in mending if x is not best) else None

    def _attempts(self, repairs: Iterable[Repair]) -> list[_Attempt]:
        attempts = []
        for repair in (replace(each, layout=self._layout) for each in repairs):
            try:
                moments = measure(self._runner, map(repair, self._batches), self._trial, self._last)
            except InvalidInput:
                if all(repair(x[:1]).shape == x[:1].shape for x in self.inputs):
                    raise
                self._untried.append(repair.bug)  # the model takes only one shape
            else:
                attempts.append(_Attempt(repair, self._reference.fit(moments)))
        return attempts

    def _best(self, attempts: Iterable[_Attempt]) -> _Attempt | None:
        return min(attempts, key=lambda attempt: self._reference.distance(attempt.fit), default=None)

    def _what_is_known(self, rows: int, images: ImageBugs | None) -> str:
        sentences = [
            f"The {rows} inputs are {self.fit.score:.3g} σ from {self._reference.name}, and no repair that was tried "
            "brings them back, so the cause is not known."
        ]
        if not isinstance(self._reference, Past) and variety.shares_a_background(self.inputs):
            sentences.append(
                "They share one background, as from a fixed camera, which never fits a baseline of varied inputs. "
                "Once watch has recorded healthy frames of that camera, source= holds it to those."
            )
        elif images:
            sentences.append("Haze, darkness, noise and other subjects look like this.")
        if images and images.impossible_range():
            sentences.append(f"Check the scaling: {images.impossible_range()}.")
        if self._untried:
            sentences.append(f"The model refused the shape that would tell whether {' or '.join(self._untried)}.")
        return " ".join(sentences)
