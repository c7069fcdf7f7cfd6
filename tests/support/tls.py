"""TLS in front of a plain server on 127.0.0.1."""

import asyncio
import ssl
import threading
from contextlib import contextmanager, suppress

import trustme


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


@contextmanager
def tls_in_front(port, authority_file):
    """Gives its endpoint, and writes the certificate of the authority that signed its own."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(authority_file)

    async def forward(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))

    with asyncio.Runner() as runner:
        server = runner.run(asyncio.start_server(forward, "127.0.0.1", 0, ssl=context))
        stop = asyncio.Event()
        thread = threading.Thread(target=runner.get_loop().run_until_complete, args=[stop.wait()])
        thread.start()
        try:
            yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            runner.get_loop().call_soon_threadsafe(stop.set)
            thread.join()
            server.close()
