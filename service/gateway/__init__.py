"""The one door that every request comes through."""
