"""A folder that answers as a bucket would, for the benchmarks. It checks no signature.

The real server shares the client's cores, and would have to store all of a sparse file.
"""

import os
import re
from bisect import bisect_right
from functools import cache
from http import HTTPStatus
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

_RANGE = re.compile(rb"\r\nrange: *bytes=(\d*)-(\d*)", re.I)
_PAGE = 1000
_RETURN = {"\r": "&#13;"}
_MODIFIED = "Last-Modified: Wed, 01 Jan 2025 00:00:00 GMT\r\n"


def _tag(status):
    return f'"{status.st_mtime_ns:016x}{status.st_size:016x}"'


class Folder:
    """Its files must not change while it is served."""

    def __init__(self, path):
        self.path, self._names = path, cache(self._find_names)

    def answer(self, request):
        if not request.key:
            return request.response(HTTPStatus.OK, self._listing(**dict(parse_qsl(request.query))))
        try:
            with open(f"{self.path}/{request.key}", "rb", buffering=0) as file:
                return self._content(request, file.fileno())
        except OSError:
            return request.error(404, "NoSuchKey")

    def _content(self, request, file):
        status = os.fstat(file)
        start, stop = 0, (size := status.st_size)
        code, headers = HTTPStatus.OK, f"ETag: {_tag(status)}\r\n{_MODIFIED}"
        if asked := _RANGE.search(request.raw):
            first, last = asked.groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if start >= size:
                return request.error(416, "InvalidRange")
            code = HTTPStatus.PARTIAL_CONTENT
            headers += f"Content-Range: bytes {start}-{stop - 1}/{size}\r\n"
        body = b"" if request.is_head else os.pread(file, stop - start, start)
        return request.response(code, body, headers, stop - start)

    def _listing(self, prefix="", delimiter="", **options):
        names = self._names(prefix, delimiter)
        after = options.get("continuation-token") or options.get("start-after", "")
        start = bisect_right(names, after)
        stop = start + min(int(options.get("max-keys", _PAGE)), _PAGE)
        page = "".join(map(self._entry, names[start:stop]))
        page += f"<IsTruncated>{str(stop < len(names)).lower()}</IsTruncated>"
        if stop < len(names):
            page += f"<NextContinuationToken>{escape(names[stop - 1])}</NextContinuationToken>"
        return f"<ListBucketResult>{page}</ListBucketResult>".encode()

    def _find_names(self, prefix, delimiter):
        found = set()
        for folder, _, files in os.walk(os.path.join(self.path, os.path.dirname(prefix))):
            for key in (os.path.join(folder, file)[len(self.path) + 1 :] for file in files):
                if key.startswith(prefix):
                    end = key.find(delimiter, len(prefix)) + 1 if delimiter else 0
                    found.add(key[:end] if end else key)
        return sorted(found)

    def _entry(self, name):
        if name.endswith("/"):
            return f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
        status = os.stat(f"{self.path}/{name}")
        return (
            f"<Contents><Key>{escape(name, _RETURN)}</Key><Size>{status.st_size}</Size>"
            f"<LastModified>2025-01-01T00:00:00.000Z</LastModified><ETag>{_tag(status)}</ETag>"
            "</Contents>"
        )
