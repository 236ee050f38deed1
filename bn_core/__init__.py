"""What the engine and the client share. It imports only NumPy, until a time or an Arrow column is read."""
