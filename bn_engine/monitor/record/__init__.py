"""Recording: requests gather their traffic in memory, and a flush stores it in time buckets."""
