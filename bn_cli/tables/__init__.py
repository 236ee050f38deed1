"""The commands that read a table: `fit`, `transform`, `baseline`, `compare` and `backtest`."""
