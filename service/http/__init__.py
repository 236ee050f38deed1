"""What every request goes through: routing, keys, limits, errors and metrics, each in one place."""
