"""The listener on real sockets. What it makes of requests is in test_service."""

import asyncio
import socket

from inline.web.gate.answers import text
from inline.web.gate.http_server import Listener

REQUEST = b"GET / HTTP/1.1\r\n\r\n"


def play(scene, handle=lambda request: text(200, "yes")):
    async def run():
        listener = Listener(bound, handle, lambda peer: None, room=3)
        listener.listen()
        async with asyncio.timeout(30):
            return await scene(lambda: asyncio.open_connection(*bound.getsockname()), listener)

    with socket.create_server(("127.0.0.1", 0)) as bound:
        return asyncio.run(run())


async def ask(reader, writer):
    writer.write(REQUEST)
    return await reader.readuntil(b"yes\n")


def test_idle_connections_make_room_for_busy_ones():
    async def scene(connect, listener):
        busy, idle = await connect(), []
        for _ in range(10):
            idle.append(await connect())
            await ask(*idle[-1])
            await ask(*busy)
        return [await reader.read() for reader, _ in idle[:8]], len(listener.connections)

    assert play(scene) == ([b""] * 8, 3)


def test_an_answer_too_large_for_the_socket_arrives_whole_and_the_connection_goes_on():
    async def scene(connect, listener):
        reader, writer = await connect()
        writer.write(REQUEST + REQUEST.replace(b"1.1", b"1.0"))
        return await reader.read(), len(listener.connections)

    answers, left = play(scene, lambda request: text(200, "z" * 10_000_000))
    assert (answers.count(b"z"), left) == (20_000_000, 0)


def test_a_slow_answer_reaches_a_client_that_has_stopped_sending_and_one_that_left_is_forgotten():
    async def slowly():
        await asyncio.sleep(0.05)
        return text(200, "yes")

    async def scene(connect, listener):
        (_, leaver), (reader, writer) = await connect(), await connect()
        leaver.write(REQUEST)
        leaver.close()
        writer.write(REQUEST)
        writer.write_eof()
        answer = await reader.read()
        while listener.connections:
            await asyncio.sleep(0.01)
        return answer

    assert play(scene, lambda request: slowly()).endswith(b"yes\n")
