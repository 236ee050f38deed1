"""HTTP/1.1 by hand, on a socket's stream."""


def post(path, body, *headers, host="test"):
    lines = [f"POST {path} HTTP/1.1", f"Host: {host}", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def send(stream, data):
    stream.write(data)
    stream.flush()


def whole_answer(stream, has_body=True):
    status = int(stream.readline().split()[1])
    headers = dict(line.decode().strip().split(": ", 1) for line in iter(stream.readline, b"\r\n"))
    return status, headers, stream.read(int(headers.get("content-length", 0)) if has_body else 0)


def answer(stream, has_body=True):
    status, _, body = whole_answer(stream, has_body)
    return status, body
