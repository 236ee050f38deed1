"""The tuned numbers of drift, of blame, and of learning, each with its reason. A check has its own in its file."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Outliers:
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
    slight_shift: float = 0.2
    """The least shift of the deep median that counts, however many inputs show it. Upside-down photos give 0.35."""
    colour_shift: float = 0.8
    """The least score of the first layers' leading channels that counts. Swapping red and blue gives 1.1 or more."""
    colour_lead: float = 2.8
    """That score is this many times the deep median for a fault of colour, where photos of food gave up to 2.6,"""
    colour_lead_within: float = 6.0
    """or this many times those layers' own median, where food gave up to 5.5."""
    median_chance: float = 0.9
    """Clean photos keep the deep median below this many σ, times √(1/inputs + 1/baseline's). They gave up to 0.82."""
    leading_chance: float = 2.2
    """Chance takes the first layers' leading channels up to this many times as far."""
    many_values_a_row: float = 16.0
    """Those figures hold from this many values of a channel for each input, which is a map of 4 × 4."""
    few_values_power: float = 0.25
    """With fewer, inputs differ more, and chance grows by this power of the lack. For one value it doubles."""
    fewest_layers: int = 10
    """A slight shift counts only in a network of so many layers,"""
    fewest_deep_channels: int = 256
    """and of so many channels in its last fifth. The figures were measured on nothing smaller."""


@dataclass(frozen=True)
class Blame:
    """Whether the statistics are at fault, and which version was the last good one."""

    close_fit: float = 0.5
    """Statistics fit as well as the best if their score is within this many drift thresholds of it."""
    spoiling_misfit: float = 0.5
    """New statistics open an incident if they fit this many σ worse. A variance that is 4 times too large gives 0.5."""
    good_misfit: float = 0.25
    """Statistics within this many σ of the traffic are trusted from then on. It is the default drift threshold."""
    spoiling_errors: float = 2.0
    """Standard errors on top of that. Few are needed, since both statistics are held against the same rows."""


@dataclass(frozen=True)
class Learning:
    """How a feed learns what is usual."""

    fewest_live_steps: int = 4
    """A feed is still learning until it has seen this many steps, however short its `learning` is."""
    fewest_file_steps: int = 7
    """The steps that a file's history needs: a week of days."""
    blocks: int = 8
    """A history is kept as this many blocks of steps, so that the oldest can be forgotten and one oddity discounted."""
    eras: int = 3
    """A history is cut into so many, each long enough to hold its cycles, to see how far the range has moved."""
    moving_seconds: int = 7 * 86_400
    """A channel forgets its old level once it has stayed at an accepted one for this long, and so for a whole week."""
    memory_seconds: int = 400 * 86_400
    """A block is forgotten once later ones cover this long. It is over a year, so that each season is remembered."""
    settling_seconds: int = 86_400
    """New steps count after this long at most. Until then a smooth fault cannot widen the range that judges it."""
    oddity_discount: float = 0.5
    """A share's or a spread's limit moves this far from the most extreme block towards the next one."""
    steps_before_discount: int = 50
    """In a shorter history no block is discounted, since each holds too few steps."""


@dataclass(frozen=True)
class Downtime:
    """When the service counts as having been away."""

    dead_seconds: float = 6.0
    """A process that has not reported for this long is taken for dead, and steps are judged without its traffic."""
    restart_seconds: float = 12.0
    """For so long after a process died its senders may be lost, which counts as downtime even if others serve."""
    return_seconds: float = 5.0
    """For so long after downtime, senders are still finding their way back. It is the client's longest pause."""
    away_seconds: float = 3.0
    """The store, or the process, was away if this long passed between two of their exchanges."""


@dataclass(frozen=True)
class Tuning:
    values: Outliers = field(default_factory=Outliers)
    drift: Drift = field(default_factory=Drift)
    dating: Dating = field(default_factory=Dating)
    models: Models = field(default_factory=Models)
    blame: Blame = field(default_factory=Blame)
    learning: Learning = field(default_factory=Learning)
    downtime: Downtime = field(default_factory=Downtime)


TUNING = Tuning()
