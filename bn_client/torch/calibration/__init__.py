"""Working out fresh running statistics, and telling whether a model's own are stale."""
