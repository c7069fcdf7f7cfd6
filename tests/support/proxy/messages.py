"""As little of HTTP as reading a bucket takes."""

import re
from http import HTTPStatus
from urllib.parse import unquote

BLANK_LINE = b"\r\n\r\n"
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.I)
_RANGE_AND_SIGNATURE = re.compile(rb"\r\n(?:range|authorization):[^\r]*", re.I)


class Request:
    """A GET or a HEAD, which has no body."""

    def __init__(self, raw):
        method, target, _ = raw.split(b" ", 2)
        path, _, self.query = target.decode().partition("?")
        self.raw, self.is_head, self.path = raw, method == b"HEAD", unquote(path[1:])
        self.bucket, _, self.key = self.path.partition("/")

    def drop_range(self):
        self.raw = _RANGE_AND_SIGNATURE.sub(b"", self.raw)

    def response(self, status, body=b"", headers="", length=None):
        length = len(body) if length is None else length
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {length}\r\n{headers}\r\n"
        )
        return head.encode() + (b"" if self.is_head else body)

    def error(self, status, code):
        return self.response(HTTPStatus(status), f"<Error><Code>{code}</Code></Error>".encode())

    def is_answered_by(self, received):
        body = received.find(BLANK_LINE) + len(BLANK_LINE)
        if body < len(BLANK_LINE):
            return False
        if self.is_head or received.startswith((b"HTTP/1.1 204", b"HTTP/1.1 304")):
            return True
        if length := _LENGTH.search(received, 0, body):
            return len(received) >= body + int(length[1])
        return received.endswith(b"\r\n0" + BLANK_LINE)  # the last chunk
