"""The proxy's process. It takes a command a line, and ends with its input."""

import asyncio
import json
import random
import resource
import socket
import ssl
import sys
from dataclasses import asdict

from .connections import Client
from .folder import Folder
from .settings import Counts, Faults


class Hub:
    """What all connections share."""

    def __init__(self, server_port):
        self.server_port, self.loop = server_port, asyncio.get_running_loop()
        self.faults, self.counts, self.random = Faults(), Counts(), random.Random(0)
        self.clients, self.waiting, self.folders = set(), set(), {}
        # This keeps the port while an outage has closed the listener.
        self._held, self._listener = socket.socket(), None
        self._held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._held.bind(("127.0.0.1", 0))
        self.port = self._held.getsockname()[1]

    async def set_faults(self, faults):
        self.faults = Faults(**faults)
        self.random.seed(self.faults.seed)
        if self.faults.outage == "refuse":
            if self._listener:
                self._listener.close()
            self._listener = None
        elif not self._listener:
            self._listener = await self.loop.create_server(
                lambda: Client(self), "127.0.0.1", self.port, reuse_port=True, backlog=4096
            )
        if self.faults.outage:
            for client in list(self.clients):
                client.reset()

    async def add_tls(self, authority_file):
        import trustme

        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(authority_file)
        options = {"ssl": context, "backlog": 4096}
        server = await self.loop.create_server(lambda: Client(self), "127.0.0.1", 0, **options)
        return server.sockets[0].getsockname()[1]

    async def read_counts(self):
        return asdict(self.counts)

    async def reset_counts(self):
        self.counts = Counts()

    async def serve(self, bucket, folder):
        self.folders[bucket] = folder and Folder(folder)


async def main(server_port):
    hub, commands = Hub(server_port), asyncio.StreamReader()
    await hub.loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    await hub.set_faults({})
    print(hub.port, flush=True)
    async for line in commands:
        name, *arguments = json.loads(line)
        print(json.dumps(await getattr(hub, name)(*arguments)), flush=True)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    asyncio.run(main(int(sys.argv[1])))
