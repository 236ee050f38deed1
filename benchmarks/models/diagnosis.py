"""How often `diagnose` names a bug, how well it mends it, and how often it names one that is not there."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from benchmarks.models.footage import BUGS, FRAMINGS, SUBJECTS, classes_of, video
from benchmarks.models.setting import BATCH, Setting, accuracy, parser_for, settings
from bn_client.torch import Diagnosis, diagnose
from examples.photos import SPOILERS

_INPUTS = 64
_REPEATS = 2  # of clean photos and of fixed cameras, in each round
_SAME_INPUT = 1e-3  # a repair that comes this close to the clean batch has undone the bug, but for rounding


def without_a_bug(setting: Setting) -> Iterator[tuple[str, Tensor]]:
    for name, spoil in (SPOILERS | FRAMINGS).items():
        yield name, setting.batch(setting.draw(_INPUTS), spoil)
    for subject in SUBJECTS:
        yield subject, setting.batch(setting.chance.permutation(classes_of(subject))[:_INPUTS].tolist())
    for scene in setting.draw(_REPEATS):
        yield "clean", setting.batch(setting.draw(_INPUTS))
        yield "fixed camera", video(setting.photos[scene], _INPUTS, setting.chance)


def diagnosed(setting: Setting, frames: Tensor, passes: list[float]) -> Diagnosis:
    """Diagnose the frames, and add the forward passes that each took to `passes`."""
    passes.append(0)

    def count(_: object, arguments: tuple[Any, ...]) -> None:
        passes[-1] += len(arguments[0]) / len(frames)

    with setting.model.register_forward_pre_hook(count):
        return diagnose(setting.model, frames.split(BATCH), setting.client, setting.prefix)


def measure(setting: Setting, rounds: int) -> str:
    """Return a row of the table. Each wrong answer is printed as it comes."""
    named, exact, false, passes = list[bool](), list[bool](), list[bool](), list[float]()
    for _ in range(rounds):
        for bug, (cause, spoil) in BUGS.items():
            classes = setting.draw(_INPUTS)
            clean = setting.batch(classes)
            found = diagnosed(setting, spoil(clean), passes)
            named.append(found.cause == cause)
            if not named[-1]:
                print(f"missed {bug}: {found.explanation}", flush=True)
            if found.repair:
                mended = found.repair(spoil(clean))
                exact.append(bool((mended - clean).abs().max() < _SAME_INPUT))
                if not exact[-1]:
                    lost = accuracy(setting.model, clean, classes) - accuracy(setting.model, mended, classes)
                    print(f"mended {bug} inexactly, {lost:.1f} points short: {found.explanation}", flush=True)
        for case, frames in without_a_bug(setting):
            found = diagnosed(setting, frames, passes)
            false.append(found.cause not in (None, "unknown"))
            if false[-1] or (case == "clean" and found.cause):
                print(f"took {case} for {found.cause}: {found.explanation}", flush=True)
    shares = " | ".join(f"{sum(each)} of {len(each)}" for each in (named, exact, false))
    return f"| {setting.name} | {shares} | {max(passes):.0f} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="Each tries every case once, on newly drawn photos.")
    arguments = parser.parse_args()
    print("| model | bugs named | repairs exact | named where there is none | most passes |\n|---|--:|--:|--:|--:|")
    for setting in settings(arguments):
        print(measure(setting, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
