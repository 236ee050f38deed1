"""HTTP without the engine: connections, routing, API keys, the memory budget, and the request as a value."""
