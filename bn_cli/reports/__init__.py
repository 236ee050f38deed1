"""The HTML reports of `compare` and `backtest`."""
