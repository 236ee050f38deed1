"""Rows that are too few to be judged, and wait for more."""

from dataclasses import dataclass, replace

import numpy as np

from bn_core.arrays import Flags
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import Joined
from bn_engine.monitor.judging.measures import FEWEST_GROSS_ROWS, FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.judging.usual import Usual


@dataclass
class Waiting:
    rows: Joined | None = None
    odd: Joined | None = None  # the latest of them, if each is grossly wrong in some channel

    def take(self, subject: Subject, rows: Joined, usual: Usual | None, changing: Flags | bool) -> Joined | None:
        """Take in a step's rows, and return those that are to be judged now, if any.

        A small step is held to `usual`, except in the channels that are known to be `changing`.
        """
        self.rows = _together(self.rows, rows)
        if rows.profile.rows >= FEWEST_ROWS_A_STEP:
            return self.release()
        if usual:
            watched = subject.watched_part(rows.profile)
            gross = max(np.where(changing, 0, check.gross_rows(watched, usual)).max() for check in subject.range_checks)
            self.odd = _together(self.odd, rows) if gross >= min(rows.profile.rows, FEWEST_GROSS_ROWS) else None
        if self.odd and self.odd.profile.rows >= FEWEST_GROSS_ROWS:
            self.rows = self.odd  # so the incident starts with them, and the healthy rows do not dilute them
            return self.release()
        return self.release() if self.odd is None and self.rows.profile.rows >= FEWEST_ROWS_A_STEP else None

    def release(self) -> Joined | None:
        rows, self.rows, self.odd = self.rows, None, None
        return rows


def _together(earlier: Joined | None, later: Joined) -> Joined:
    return replace(earlier, profile=Profile.merged([earlier.profile, later.profile])) if earlier else later
