"""Incidents: each feed learns what is usual for it, and a step that leaves that opens an incident."""
