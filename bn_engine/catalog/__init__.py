"""Named, versioned layers: a cache to read them from, and one writer that commits changes in groups."""
