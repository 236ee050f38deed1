"""Prometheus metrics: counted cheaply in each worker, merged and held to their budgets at the scrape."""
