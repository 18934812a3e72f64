"""A TCP relay on loopback that makes a server seem far away. It limits no bandwidth."""

import asyncio
import multiprocessing
import socket
from contextlib import contextmanager, suppress


@contextmanager
def relay(upstream, delay):
    """Yields its port. Whatever a client sends arrives `delay` seconds later, so that is a request's round trip."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener, upstream, delay))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve(listener, upstream, delay):
    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", upstream, limit=1 << 22)
        await asyncio.gather(_pump(from_client, to_server, delay), _pump(from_server, to_client, 0))

    async def main():
        await (await asyncio.start_server(connect, sock=listener, limit=1 << 22)).serve_forever()

    asyncio.run(main())


async def _pump(reader, writer, delay):
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while data := await reader.read(1 << 22):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)
