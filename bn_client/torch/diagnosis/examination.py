"""Trying repairs on a sample of inputs, and saying what was found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from bn_client import InvalidInput
from bn_client.torch.diagnosis import variety
from bn_client.torch.diagnosis.channel_bugs import channel_repairs
from bn_client.torch.diagnosis.fit import Fit, Normal
from bn_client.torch.diagnosis.image_bugs import ImageBugs, Numbers
from bn_client.torch.diagnosis.repair import Cause, Repair
from bn_client.torch.diagnosis.sample import Sample
from bn_client.torch.modules import BatchNorm
from bn_client.torch.passes import order_of_running
from bn_client.torch.weights import own_weights

FEWEST_INPUTS = 16  # with fewer, their own noise cannot be told

_LEAST_GAIN = 0.05  # in standard errors. A repair must also gain this much, where clean samples hardly differ
_GAIN_DEVIATIONS = 0.7  # of clean samples' misfit. The gain is measured on the same inputs, so it is less noisy
_MOSTLY_MENDED = 0.6  # a scaling that leaves this share of the score is kept while a second bug is looked for
_SCENES_AN_INPUT = 0.6  # varied photos gave at least 0.85, however spoiled, and 16 scenes in 64 frames at most 0.4
_ENOUGH_SCENES = 48  # however often each one comes


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`.

    Attributes:
        cause: "channel_order", "rotation", "scaling", "frozen" or "unknown". None if the inputs are as usual.
        explanation: The finding in words.
        repair: A function that returns a fixed copy of a batch, or None.
    >>> found = diagnose(model, [images * 255], client, "cnn")
    >>> torch.allclose(found.repair(images * 255), images, atol=1e-5)
    True
    """

    cause: Cause | None
    explanation: str
    repair: Repair | None = None


class _Trial(NamedTuple):
    repair: Repair
    fit: Fit


class Examination:
    """A sample of inputs, run through a model. Make it and use it within `not_traffic`."""

    def __init__(
        self, model: nn.Module, modules: Mapping[str, BatchNorm], normals: Mapping[str, Normal], sample: Sample
    ) -> None:
        self.inputs = sample.inputs
        self._model, self._modules, self._normals, self._sample = model, modules, normals, sample
        self._untried: list[str] = []
        with order_of_running(model) as ran:
            self.fit = Fit.of(model, modules, normals, sample.batches)
        self._ran = ran

    def few_scenes(self) -> int | None:
        """Return how many scenes the inputs show, if those are too few to stand for a distribution."""
        scenes = variety.count_scenes(self.inputs, self.fit.signatures)
        return round(scenes) if scenes < min(_SCENES_AN_INPUT * self.fit.rows, _ENOUGH_SCENES) else None

    def diagnosis(self, mean: Numbers, std: Numbers) -> Diagnosis:
        """Name the bug whose repair brings the statistics back to normal. It takes at most eight more passes."""
        rows = self.fit.rows
        are_images = bool(self.inputs) and self.inputs[0].ndim == 4
        not_finite = sum(int((~x.isfinite()).flatten(1).any(1).sum()) for x in self.inputs)
        if not_finite:
            return Diagnosis("unknown", f"{not_finite} of {rows} inputs hold NaN or infinity; mend that first.")
        images = ImageBugs(self.inputs, mean, std) if are_images else None
        if variety.is_frozen(self.inputs):
            return Diagnosis("frozen", f"The {rows} inputs are one and the same: the source is frozen, or blank.")
        if rows < FEWEST_INPUTS:
            raise InvalidInput(
                "batch_too_small", f"a diagnosis takes {FEWEST_INPUTS} inputs, and 64 are best; got {rows}"
            )
        found = self._image_bug(images) if images else self._channel_bug()
        if found:
            return Diagnosis(
                found.repair.cause,
                f"{found.repair.bug[0].upper()}{found.repair.bug[1:]}. Undoing that takes {rows} inputs from "
                f"{self.fit.score:.3g} σ to {found.fit.score:.3g} σ from the baseline, which is normal for so many.",
                replace(found.repair, layout=(self.inputs[0].ndim, self.inputs[0].shape[1])),
            )
        if self.fit.is_usual:
            return Diagnosis(None, f"The {rows} inputs are as usual: {self.fit.score:.3g} σ from the baseline.")
        if variety.is_blank(self.inputs):
            return Diagnosis("frozen", f"The {rows} inputs are blank, as under a cover or without light.")
        return Diagnosis("unknown", self._what_is_known(images))

    def _image_bug(self, images: ImageBugs) -> _Trial | None:
        """Try the scalings, and then the rearrangements on top of the one that helped, since bugs come in pairs."""
        scaled = _best(self._trials([] if self.fit.is_usual else images.scalings()))
        if scaled and not (_mends(scaled.fit, self.fit) or scaled.fit.score < _MOSTLY_MENDED * self.fit.score):
            scaled = None
        repairs = [scaled.repair.then(each) if scaled else each for each in images.rearrangements()]
        rearranged = _best(self._trials(repairs))
        if rearranged and _mends(rearranged.fit, scaled.fit if scaled else self.fit):
            return rearranged
        return scaled if scaled and _mends(scaled.fit, self.fit) else None

    def _channel_bug(self) -> _Trial | None:
        """Return the one repair that mends rows or signals. Of two that do, the wrong one would do harm."""
        if self.fit.is_usual or not self.inputs or not self.inputs[0].is_floating_point():
            return None
        first = next(iter(self.fit.layers))
        before = list(self._ran.values())[: list(self._ran).index(first)]
        with_weights = [module for module in before if own_weights(module)]
        repairs = channel_repairs(self.inputs, with_weights, self._normals[first], self.fit.layers[first])
        mending = [trial for trial in self._trials(repairs) if _mends(trial.fit, self.fit)]
        best = _best(mending)
        return best if best and all(_mends(best.fit, x.fit) for x in mending if x is not best) else None

    def _trials(self, repairs: Iterable[Repair]) -> list[_Trial]:
        trials = []
        for repair in repairs:
            try:
                fit = Fit.of(self._model, self._modules, self._normals, map(repair, self._sample.batches))
            except (RuntimeError, AssertionError, ValueError):
                if all(repair(x[:1]).shape == x[:1].shape for x in self.inputs):
                    raise
                self._untried.append(repair.bug)  # the model takes only one shape
            else:
                trials.append(_Trial(repair, fit))
        return trials

    def _what_is_known(self, images: ImageBugs | None) -> str:
        sentences = [
            f"The {self.fit.rows} inputs are {self.fit.score:.3g} σ from the baseline, and no repair that was tried "
            "brings them back, so the cause is not known."
        ]
        scenes = self.few_scenes()
        if scenes is not None:
            sentences.append(
                f"They show {scenes_in_words(scenes)}, as from a fixed camera, which never fits a baseline of varied "
                "inputs. To name a bug there, publish the model under another name, with that camera's own healthy "
                "frames as the baseline."
            )
        elif images:
            sentences.append("Haze, darkness, noise and other subjects look like this.")
        if images and images.impossible_range():
            sentences.append(f"Check the scaling: {images.impossible_range()}.")
        if not self.inputs:
            sentences.append("No repair could be tried, since the batches are not tensors of one kind.")
        if self._untried:
            sentences.append(f"The model refused the shape that would tell whether {' or '.join(self._untried)}.")
        return " ".join(sentences)


def scenes_in_words(scenes: int) -> str:
    return "one scene" if scenes <= 1 else f"about {scenes} scenes"


def _best(trials: Iterable[_Trial]) -> _Trial | None:
    return min(trials, key=lambda trial: (trial.fit.misfit, trial.fit.score), default=None)


def _mends(after: Fit, before: Fit) -> bool:
    """Say whether a repair makes the inputs usual, and gains more than chance would."""
    gain = before.misfit - after.misfit
    return gain > _LEAST_GAIN and after.is_usual and gain > _GAIN_DEVIATIONS * after.chance.deviation
