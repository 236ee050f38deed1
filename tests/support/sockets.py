"""Requests that no HTTP client would make: partial, stalled, abandoned."""

import http.client
import socket


def begin_request(server, path, length, content_type="application/x-npy", receive_buffer=None):
    """A connection on which the headers of a POST have been sent. With no length, the body is chunked."""
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n".encode()
    )
    return connection


def read_answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()
