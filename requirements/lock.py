"""Rewrite the two pin files from the packages installed in this environment: `make lock`."""

from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = "batchnorm-service"
# torch's GPU libraries differ by platform, and torch pins them itself.
LEFT_TO_TORCH = ("nvidia-", "cuda-", "triton==")


def pins(name: str, extras: set[str], seen: set[tuple[str, str]]) -> set[str]:
    installed = distribution(name)
    found = set() if name == PROJECT else {f"{canonicalize_name(name)}=={installed.version.partition('+')[0]}"}
    for extra in {"", *extras} - {done for package, done in seen if package == name}:
        seen.add((name, extra))
        for requirement in map(Requirement, installed.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                found |= pins(requirement.name, requirement.extras, seen)
    return {pin for pin in found if not pin.startswith(LEFT_TO_TORCH)}


if __name__ == "__main__":
    own = map(Requirement, distribution(PROJECT).requires or ())
    markers = {each.name: f"; {each.marker}" for each in own if each.marker and "extra" not in str(each.marker)}
    runtime = pins(PROJECT, {"postgres"}, set())
    for file, chosen in {"runtime": runtime, "development": pins(PROJECT, {"dev"}, set()) - runtime}.items():
        lines = [
            "# Written by `make lock`.",
            *(pin + markers.get(pin.partition("==")[0], "") for pin in sorted(chosen)),
        ]
        Path(__file__).with_name(f"{file}.txt").write_text("\n".join(lines) + "\n")
