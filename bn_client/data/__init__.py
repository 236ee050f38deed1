"""The caller's arrays, frames and records, as the client reads and returns them."""
