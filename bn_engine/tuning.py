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
class Measuring:
    """How a step is measured."""

    fewest_rows: int = 20
    """Steps are joined until they have this many rows. With fewer, a tenth of the values is a single one."""
    fewest_values: int = 2
    """A channel with fewer values is measured only by its missing share."""
    outer_share: float = 0.1
    """The share of the values below the low percentile, and above the high one. Farther out, heavy tails are jumpy."""
    tail_share: float = 0.002
    """The share of the values beyond a tail. It is well inside 1%, so that a default in 1% of the rows shows."""
    tail_values: float = 1.5
    """A tail also leaves out the single most extreme value, because one stray value should wake nobody."""
    island_share: float = 0.05
    """An extreme value stands apart like a leaked default if it has this share of the step, and comes twice,"""
    island_gap: float = 0.1
    """and if this share of the step's range lies between it and the next value."""
    error_reach: float = 2.5
    """A percentile's error is read this many standard errors away, so that it spans the gaps between whole numbers."""
    most_decimals: int = 6
    """Values with more decimals than this count as unrounded. float32 cannot hold more."""
    sigma_error: float = 1.0
    """The relative error of σ, times the root of the rows. It is that of a kurtosis of 5."""
    most_values_a_row: float = 16.0
    """An image's pixels count as at most this many independent values."""
    watched_a_layer: int = 32
    """The channels of a network's layer that are measured. Its typical channel decides, and a sample shows that."""
    identical_sigmas: float = 1e-5
    """Batches whose means differ by less than this many σ hold the same inputs. It allows for float32's rounding."""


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
    bulk_share: float = 0.8
    """A history's own faults are told from the bulk of its steps, which leaves room for a fifth of faulty ones."""
    fault_share_ranges: float = 1.5
    """A step's share is a fault beyond the bulk by this many times the bulk's own range,"""
    fault_share_angle: float = 0.3
    """and by this much after the arcsine, which from nothing is 9 points,"""
    fault_share_errors: float = 2.0
    """plus this many standard errors."""
    fault_tail_spans: float = 3.0
    """A step's tail is a fault this many times the other steps' whole span beyond them."""
    fault_level_ranges: float = 6.0
    """A step's level is a fault this many times the bulk's range of levels beyond it,"""
    fault_level_widths: float = 0.5
    """plus this share of the usual width."""
    fault_spread_factor: float = 10.0
    """A step's spread is a fault at this factor from the bulk's, as after a change of unit."""
    fewest_recurrences: int = 3
    """What comes at the same hour or weekday this often, and on half of the days or weeks, is no fault."""


@dataclass(frozen=True)
class Margins:
    """How far beyond its learnt range a measure must lie. They were set on the benchmark's tuning tables."""

    range_share: float = 0.1
    """Each margin includes this share of the learnt range."""
    short_history: float = 3.0
    """That share grows by this over the root of the steps learnt, since a short history understates the range."""
    errors: float = 4.7
    """Standard errors from the middle of the range. The range itself covers some; the step's noise adds the rest."""
    errors_for_width: float = 0.3
    """More of them for a wide layer, times √(2 ln channels), to keep false alarms level for each layer."""
    range_errors: float = 0.85
    """A range of n steps reaches about this times √(2 ln n) standard errors from its middle."""
    fewest_errors: float = 1.0
    """However long the history, the step's own noise counts this much."""
    fewest_share_errors: float = 1.5
    """It counts more for a share, since one that has always been 0 shows no noise in its range."""
    missing_angle: float = 0.04
    """The least rise of the missing share, after the arcsine. With 1,000 rows, 2% shows where there were none."""
    one_value_angle: float = 0.08
    """The same for the share of one value, which ties and rounding move more."""
    whole_share: float = 0.85
    """A channel that is all missing or all one value is unusual unless earlier steps reached this share."""
    level_widths: float = 0.1
    """The least change of a level, as a share of the usual width. For a Gaussian that is a quarter of σ."""
    model_level_widths: float = 0.02
    """The same within a network, where most of σ lies within each input and a fault moves the means far less."""
    spread_log: float = 0.25
    """The least change of a spread, as a logarithm."""
    most_spread_range: float = 2.0
    """A spread's range counts as at most this logarithm. It is infinite for a channel that is sometimes constant."""
    tail_reach: float = 1.5
    """A value is `outside` if it is beyond the farthest tail by this many times that tail's length,"""
    tail_spans: float = 0.25
    """plus this share of the span between the tails, for a side that has no length."""
    island_spans: float = 0.1
    """A value that stands apart is `outside` at this share of the span between the outer percentiles."""
    most_heaviness: float = 4.0
    """A heavy tail gets at most this many times that margin. It is enough for a Pareto tail of index 1.5."""
    constant_span: float = 10.0
    """A constant has no span, and is given this many times its size, or its size is taken to be 1."""
    coarse_share: float = 0.1
    """New decimals count in whole numbers, or where one value has had this share. Elsewhere they are only rounding."""
    coarse_values: float = 3.5
    """That share must also be this many values, which a small step of rounded numbers does not reach by chance."""
    season_jumps: float = 1.3
    """A level may leave its range at this many times its fastest pace so far, which is how a season arrives,"""
    season_drifts: float = 2.0
    """and by this many times as much as the range has moved before. A feed without seasons has no such freedom."""
    sudden_jumps: float = 1.5
    """Even within its range, a level is unusual if it jumps this many times as far as it ever has."""
    layer_share: float = 0.125
    """The share of a network layer's channels that must be unusual. Among thousands, a few always are."""
    early_layers: float = 1 / 3
    """A model's incident is of the kind `input` if it shows in this first share of the layers."""


@dataclass(frozen=True)
class AnyHour:
    """What is wrong at any hour, against a baseline, while a feed is still learning."""

    missing_factor: float = 5.0
    """By Markov's inequality, a healthy feed has this many times the baseline's missing share a fifth of the time,"""
    missing_share: float = 0.02
    """and this much is added for a baseline that has none."""
    stuck_share: float = 0.9
    """One value has taken over when it has this share of a step,"""
    rare_share: float = 0.2
    """if no value has this share of the baseline. A commoner one may simply be the night's."""
    tail_factor: float = 2.0
    """The margin for `outside` is this many times the usual one, since one hour can hold all of a baseline's tail."""
    errors: float = 3.0
    """Standard errors for the missing share."""


@dataclass(frozen=True)
class Volume:
    """When a feed has too few rows."""

    weeks: int = 4
    """Each hour of the week remembers this many weeks, which outvote one holiday."""
    low_share: float = 0.65
    """Fewer than this share of the usual rows is a shortfall. A day at half its volume must count."""
    recovered_share: float = 0.8
    """One step with this share of the usual rows ends a shortfall."""
    errors: float = 6.0
    """Standard errors of the count. An empty stretch of a steady feed reaches this when 9 rows were due."""
    busiest_hour: float = 2.0
    """The hour that a change of the clocks moves out of a long step can be this many times as busy as its average."""
    steady_dispersion: float = 1.5
    """An hour whose steps vary up to this many times as Poisson counts do is held to its mean, else to its least."""
    fewest_pairs: int = 6
    """The pairs of hours needed to tell how much a feed's volume varies."""
    longest_observed_silence: int = 3 * 86_400
    """Only this much of a pause counts towards `learning`: a weekend does, the weeks before a launch do not."""
    silence_factor: float = 1.5
    """A feed that comes in bursts is silent after this many times its longest pause,"""
    silence_doubt: float = 10.0
    """plus this over the number of pauses seen, since a few of them understate the longest."""


@dataclass(frozen=True)
class Incidents:
    """When an incident ends, and whose it is."""

    calm_steps: int = 3
    """The usual steps that end an incident. Fewer would split one flickering fault into many pages."""
    small_part: float = 0.25
    """Parts with less than this share of the rows answer for the whole feed only if it is usual without them."""
    fewest_for_majority: int = 3
    """So many parts with one fault, if they are most of the parts, make it the whole feed's."""
    explained_share: float = 0.5
    """Parts answer for the whole feed's shortfall if they lack this share of the rows that it lacks."""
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
    values: Values = field(default_factory=Values)
    drift: Drift = field(default_factory=Drift)
    dating: Dating = field(default_factory=Dating)
    models: Models = field(default_factory=Models)
    blame: Blame = field(default_factory=Blame)
    measuring: Measuring = field(default_factory=Measuring)
    learning: Learning = field(default_factory=Learning)
    margins: Margins = field(default_factory=Margins)
    any_hour: AnyHour = field(default_factory=AnyHour)
    volume: Volume = field(default_factory=Volume)
    incidents: Incidents = field(default_factory=Incidents)


TUNING = Tuning()
