"""Reporting the traffic of what runs in the caller's process: local layers and watched models."""
