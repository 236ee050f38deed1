"""What every check builds on: its contract, and the learning of ranges. No check itself is here."""
