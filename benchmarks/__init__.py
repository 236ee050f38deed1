"""Benchmarks. Each measures its contenders in one run, and reports ratios."""
