"""Drift: how a window of recorded traffic differs from the baseline, or from the statistics that serve it."""
