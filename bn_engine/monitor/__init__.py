"""Watching inference traffic: gathered in memory, kept in time buckets, compared with the statistics."""
