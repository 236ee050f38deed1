"""Finding the last version of a layer whose statistics were still good."""

from collections.abc import Callable, Iterable

from bn_engine.layer import Layer


def last_good_version(
    read: Callable[[int], Layer | None], fits: Callable[[Layer], bool], bad: Layer, hints: Iterable[int]
) -> Layer | None:
    """Return the last version before `bad` that `read` still finds and that fits.

    Each try reads the store. So the search leaps back ever farther, also trying the `hints`, and then bisects the
    last leap.
    """

    def if_good(number: int) -> Layer | None:
        layer = read(number)
        return layer if layer and fits(layer) else None

    earlier = range(bad.first_version, bad.version)
    leaps = {bad.version - 2**power for power in range(len(earlier).bit_length())}
    first_bad = bad.version
    for number in sorted(filter(earlier.__contains__, {*leaps, *hints, earlier.start}), reverse=True):
        good = if_good(number)
        if good is None:
            first_bad = number
            continue
        while first_bad - good.version > 1:
            middle = (good.version + first_bad) // 2
            later = if_good(middle)
            if later is None:
                first_bad = middle
            else:
                good = later
        return good
    return None
