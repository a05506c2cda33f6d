"""A real QUIC server, which only its processor limits, its clients, and forged handshakes."""

import asyncio
import gc
import ssl
import sys
import time
from contextlib import ExitStack, suppress
from random import Random

from aioquic.asyncio import connect, serve
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import HandshakeCompleted, PingAcknowledged

from inline.lab import plan
from inline.lab.stamp import address_in, udp
from inline.lab.traffic.exchanges import any_port
from netns.servers import folder_for

SERVER = plan.SERVER.v4, 443
PROTOCOLS = ["drill"]
FILE_BYTES = 6_000_000


def start_quic(host):
    folder = folder_for(host, "quic")
    certificate = (
        f"-x509 -newkey rsa:3072 -nodes -subj /CN=example.test -keyout {folder}/key -out {folder}/crt"
    )
    host.run(f"openssl req {certificate}")
    process = host.start(sys.executable, "-m", __name__, folder)
    process.wait_until(lambda: "serving" in process.log, "the QUIC server to start")


def initials(count):
    """The first packets of so many connections, from anywhere. A post-quantum key share takes two."""
    random = Random(1)
    sources = ((address_in(plan.SPARE_CLIENTS, random), any_port(random)) for _ in range(count))
    return [
        udp(source, SERVER, datagram)
        for source in sources
        for datagram, _ in _connection().datagrams_to_send(time.monotonic())
    ]


class Visitors:
    """Drive it with `running`. At `every` so many turns a newcomer connects, and waits for its `patience`.

    Once they `stay`, those that have connected take turns to ping instead.
    """

    def __init__(self, host, sources, *, every, patience):
        self.tried = self.served = 0
        self._host, self._sources, self._every, self._patience = host, sources, every, patience
        self._sockets, self._connections, self._asked_at = ExitStack(), [], {}
        self._turns, self._are_staying = 0, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.close()

    def stay(self):
        self._are_staying = True

    def count_afresh(self):
        self.tried, self.served, self._asked_at = 0, 0, {}

    def ask(self):
        self._turns += 1
        if self._turns % self._every:
            return
        if self._are_staying:
            self._connections[self._turns // self._every % len(self._connections)][0].send_ping(self._turns)
        else:
            sock = self._sockets.enter_context(self._host.listen(*next(self._sources), udp=True, timeout=0))
            self._connections.append((_connection(), sock, self._turns))
        self._asked_at[self._turns] = time.monotonic()
        self.tried += 1

    def listen(self):
        now = time.monotonic()
        for connection, sock, number in self._connections:
            with suppress(BlockingIOError):
                while True:
                    connection.receive_datagram(sock.recv(2048), SERVER, now)
            if (connection.get_timer() or now) < now:
                connection.handle_timer(now)
            for datagram, _ in connection.datagrams_to_send(now):
                sock.sendto(datagram, SERVER)
            for event in iter(connection.next_event, None):
                if isinstance(event, HandshakeCompleted | PingAcknowledged):
                    asked_at = self._asked_at.pop(getattr(event, "uid", number), 0)
                    self.served += now - asked_at <= self._patience

    def wait(self):
        """Call once it is no longer being driven."""
        deadline = time.monotonic() + self._patience
        while self._asked_at and time.monotonic() < deadline:
            self.listen()
            time.sleep(0.01)
        return self.served, self.tried


def download(host):
    """Returns how many bytes came."""

    async def fetch():
        async with connect(*SERVER, configuration=_client_settings()) as connection:
            reader, writer = await connection.create_stream()
            writer.write_eof()
            return len(await reader.read())

    with host.entered():
        return asyncio.run(asyncio.wait_for(fetch(), 60))


def _client_settings():
    return QuicConfiguration(alpn_protocols=PROTOCOLS, verify_mode=ssl.CERT_NONE)


def _connection():
    connection = QuicConnection(configuration=_client_settings())
    connection.connect(SERVER, time.monotonic())
    return connection


def _send_file(_, writer):
    writer.write(bytes(FILE_BYTES))
    writer.write_eof()


async def _serve(folder):
    gc.disable()  # or it stands still for half a second at a time, whatever it is sent
    settings = QuicConfiguration(is_client=False, alpn_protocols=PROTOCOLS)
    settings.load_cert_chain(f"{folder}/crt", f"{folder}/key")
    await serve(*SERVER, configuration=settings, stream_handler=_send_file)
    print("serving", flush=True)
    await asyncio.sleep(600)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
