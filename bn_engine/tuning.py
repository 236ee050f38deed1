"""Every tuned number that decides a verdict, each with its reason.

Sizes that only bound memory, disk or time stand beside the code that they bound.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Values:
    """Which values are too extreme to be taken as they are."""

    fence: float = 16.0
    """A value this many σ from the mean is wild. By Chebyshev's inequality, at most 1 in 256 honest values is."""
    far_fence: float = 100.0
    """Wild values beyond this many σ are also counted apart, since even a few of them prove a fault."""
    wild_left_out: int = 3
    """Wild values on each side that a verdict ignores, so that a stray value neither sets nor clears it."""
    rows_for_each_left_out: int = 10
    """A small window loses fewer than that: one value, and another for so many rows."""
    points_that_show_tails: int = 128
    """With fewer points than this, a summary says too little about the outermost percent of its values."""
    assumed_kurtosis: float = 6.0
    """For values that are known only by their moments. A Gaussian has 3, and an exponential 9."""
    tie_share: float = 1 / 256
    """Values that differ by less than this share of their size count as equal: it is the rounding of bfloat16."""
    tie_sigmas: float = 0.01
    """Equal values never differ by more than this many σ, or large numbers with a small spread would all be equal."""
    tie_noise: float = 1e-5
    """Values this many σ apart are always equal, for a 0 that has been through arithmetic."""


@dataclass(frozen=True)
class Drift:
    """When a window of traffic differs from its baseline, or from the statistics that serve it."""

    fewest_rows: int = 30
    """The rows that a baseline needs, and that a stretch needs before it counts as empty or as normal again."""
    missing_change: float = 0.05
    """The least change in the missing share that counts. Smaller ones come and go in real tables."""
    distance_per_sigma: float = 0.4
    """Turns the threshold in σ into one for Kuiper's distance. Shifting a Gaussian by 1 σ gives about this distance."""
    windows_per_false_alarm: float = 300.0
    """The margins for mean, spread and missing values are set for one false alarm of a layer in so many windows."""
    shape_surprise: float = 12.5
    """The margin for shape, as a log-probability. It is stricter than the others, because its ranks are sampled."""
    widening_errors: float = 2.5
    """Standard errors for a wider spread. They come from the traffic's own tails, and so grow with a false lead."""
    errors_without_baseline: float = 4.0
    """Standard errors for the score without a baseline. It keeps 64 heavy-tailed channels under 1% of windows."""
    unseen_rows: int = 12
    """A baseline misses a tail in which it should have had this many rows once in 160,000 times."""
    fewest_flags: int = 30
    """The set flags that a window must expect before their absence counts."""
    flag_tolerance: float = 0.05
    """A channel is taken for a flag if its variance is within this share of p(1 - p)."""
    least_dependable_sigma: float = 0.01
    """If less than this share of a baseline's σ comes from its common values, a narrowing cannot be told."""
    deciding_share: float = 0.1
    """The share of the rows that a pin needs to decide a layer's verdict, so that a canary cannot flip it."""


@dataclass(frozen=True)
class Dating:
    """When a change began and ended."""

    prior_rows: int = 2
    """Rows of the reference's variance that are added to a stretch, or one row alone would look stuck."""
    least_missing_rate: float = 1e-3
    """The missing share that a complete baseline is taken to have, so that one null is not infinitely unlikely."""
    calm_share: float = 0.5
    """A stretch is normal again only if it shows less than this share of the change."""
    calm_errors: float = 5.0
    """Standard errors by which a stretch must fall short of a change to split it into two episodes."""
    unmixed_share: float = 0.95
    """A bucket that shows less than this share of the change also holds normal rows."""
    trace_strength: float = 0.5
    """A bucket just before a change holds its start if it shows this share of the least change that counts."""


@dataclass(frozen=True)
class Models:
    """One verdict on a whole model. Shifts are in drift thresholds, set on six ImageNet models of three families."""

    broad_shift: float = 1.45
    """The early layers' median channel moves this far for a fault of the input. No other subject gave over 0.7."""
    narrow_shift: float = 1.7
    """The middle layers' leading channels move this far, beyond half of the deep median, under compression."""
    deep_shift: float = 0.5
    """The deep layers' median channel moves this far for another subject."""
    leading_share: float = 0.03
    """The share of a layer's channels that are its leading ones."""
    fewest_leading: int = 3
    """The leading channels of a narrow layer, so that one odd channel does not decide."""


@dataclass(frozen=True)
class Blame:
    """Whether the statistics are at fault, and which version was the last good one."""

    close_fit: float = 0.5
    """Statistics fit as well as the best if their score is within this many drift thresholds of it."""


@dataclass(frozen=True)
class Tuning:
    values: Values = field(default_factory=Values)
    drift: Drift = field(default_factory=Drift)
    dating: Dating = field(default_factory=Dating)
    models: Models = field(default_factory=Models)
    blame: Blame = field(default_factory=Blame)


TUNING = Tuning()
