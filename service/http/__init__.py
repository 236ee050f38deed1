"""HTTP without the engine: connections, routing, API keys, the memory budget, and the request as a value."""

# An ASGI extension: a function that takes the memory for exactly the rest of a body with a Content-Length.
# From then on the socket writes there, and each message's body is a view of what has newly arrived.
RECEIVE_INTO = "batchnorm.receive_into"
