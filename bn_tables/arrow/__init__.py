"""The formats whose columns have types: Parquet, Arrow and JSON Lines."""
