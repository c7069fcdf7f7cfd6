"""A client's connection, and the one to the server that it opens when it needs it.

Requests pass unchanged, Host included, so their signatures hold.
"""

import asyncio
import re
import socket
import struct
from http import HTTPStatus

from .messages import BLANK_LINE, Request
from .settings import DRAWN

_ERROR_PAGES = (b"", b"<html><body>Busy</body></html>", b"<Error><Code>SlowDown</Code></Error>")


class Client(asyncio.Protocol):
    def __init__(self, hub):
        self.hub, self.received, self.server = hub, b"", None
        self.request = self.fault = self.timer = self.connecting = None

    def connection_made(self, transport):
        self.transport = transport
        self.hub.clients.add(self)
        self.hub.counts.connections += 1

    def connection_lost(self, error):
        self.hub.clients.discard(self)
        self.hub.waiting.discard(self)
        for pending in filter(None, (self.timer, self.connecting)):
            pending.cancel()
        if self.server:
            self.server.abort()

    def reset(self):
        if not self.transport.is_closing():
            at_once = struct.pack("ii", 1, 0)
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            self.transport.abort()

    def data_received(self, data):
        self.received += data
        if not self.received.endswith(BLANK_LINE):
            return
        self.request, self.received = Request(self.received), b""
        self._count_request()
        faults = self.hub.faults
        if faults.outage:
            self.reset()
            return
        if faults.ignore_range:
            self.request.drop_range()
        self.fault = self._draw_fault()
        if delay := faults.slow_seconds if self.fault == "slow" else faults.delay:
            self.timer = self.hub.loop.call_later(delay, self._fetch)
        else:
            self._fetch()

    def _count_request(self):
        counts, path = self.hub.counts, self.request.path
        self.hub.waiting.add(self)
        counts.requests += 1
        counts.most_at_once = max(counts.most_at_once, len(self.hub.waiting))
        if signer := re.search(r"Credential=(\w+)/", self.request.raw.decode()):
            counts.signers[signer[1]] = counts.signers.get(signer[1], 0) + 1
        if self.request.key:
            counts.keys[path] = counts.keys.get(path, 0) + 1
        else:
            counts.listings += 1

    def _draw_fault(self):
        faults, counts, draw = self.hub.faults, self.hub.counts, self.hub.random.random()
        if faults.only in self.request.path or faults.only in self.request.query:
            for fault in DRAWN:
                if (draw := draw - getattr(faults, fault)) < 0:
                    setattr(counts, fault, getattr(counts, fault) + 1)
                    return fault
        return None

    def _fetch(self):
        if self.fault == "unavailable":
            self.answer(self.request.error(503, "SlowDown"))
        elif self.fault == "error_page":
            self.answer(self.request.response(HTTPStatus.OK, self.hub.random.choice(_ERROR_PAGES)))
        elif folder := self.hub.folders.get(self.request.bucket):
            self.answer(folder.answer(self.request))
        elif self.server:
            self.server.write(self.request.raw)
        else:
            self.connecting = self.hub.loop.create_task(self._connect())

    async def _connect(self):
        address = "127.0.0.1", self.hub.server_port
        try:
            await self.hub.loop.create_connection(lambda: Server(self), *address)
        except OSError:
            self.reset()

    def answer(self, response):
        self.hub.waiting.discard(self)
        if self.fault == "weak_tag":
            response = re.sub(rb"(?i)(\r\netag: *)", rb"\1W/", response, count=1)
        if self.hub.faults.drop_tokens:  # The length stays.
            response = response.replace(b"NextContinuationToken", b"NoneContinuationToken")
        body = len(response) - response.find(BLANK_LINE) - len(BLANK_LINE)
        lost = body // 2 + 1 if self.fault == "cut_short" else 0
        self.hub.counts.bytes += max(body - lost, 0)
        self.transport.write(response[:-lost] if lost else response)
        if lost:
            self.transport.close()


class Server(asyncio.Protocol):
    def __init__(self, client):
        self.client, self.received = client, bytearray()

    def connection_made(self, transport):
        self.client.server = transport
        transport.write(self.client.request.raw)

    def connection_lost(self, error):
        self.client.transport.close()

    def data_received(self, data):
        self.received += data
        if self.client.request.is_answered_by(self.received):
            response, self.received = self.received, bytearray()
            self.client.answer(response)
