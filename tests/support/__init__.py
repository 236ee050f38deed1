"""What the tests share: real servers, real databases, and the oracle."""
