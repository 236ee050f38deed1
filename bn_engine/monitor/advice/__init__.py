"""What to do about an incident or a drift, and which version to go back to."""
