"""The real thing on loopback: the web process under its service, nginx, and an origin."""

import asyncio
import base64
import hashlib
import http.client
import json
import os
import re
import select
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from inline.decisions.service import DecisionService
from inline.lab.host import wait_for
from inline.rules.load import parse_rules
from inline.web.service import WebService
from tests.decisions.builders import NoSets

SHIPPED_CONFIG = Path(__file__).parents[2] / "deploy" / "nginx.conf"
ORIGINS_PAGE = b'<link rel=icon href=data:,><h1>The origin</h1><p id=end style="margin:300vh 0">The end'
ANY_CERTIFICATE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
ANY_CERTIFICATE.check_hostname, ANY_CERTIFICATE.verify_mode = False, ssl.CERT_NONE
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
WEBSOCKET_GREETING = (
    b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Accept: %s\r\n\r\n\x81\x05hello"
)


def shipped_config(port, gate, origin, log, state_dir, https=None):
    """deploy/nginx.conf, with only its addresses, names and files changed. `https` is a second port."""
    config = SHIPPED_CONFIG.read_text()
    changes = {
        "listen 80;": f"listen 127.0.0.1:{port};",
        "listen [::]:80;": f"listen [::1]:{port};",
        "listen 443 ": f"listen 127.0.0.1:{https} ",
        "listen [::]:443 ": f"listen [::1]:{https} ",
        "127.0.0.1:8080;": f"127.0.0.1:{origin};",
        "127.0.0.1:8081;": f"127.0.0.1:{gate};",
        "example.org www.example.org": ".example.test",
        "/etc/ssl/example.org": str(state_dir.parent),
        "/var/log/nginx/inline.log": str(log),
        "/var/lib/inline": str(state_dir),
    }
    for old, new in changes.items():
        assert old in config
        config = config.replace(old, new)
    if not https:
        return re.sub(r".*ssl.*\n", "", config)
    words = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=test", "-newkey", "ec"]
    words += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", "privkey.pem", "-out", "fullchain.pem"]
    subprocess.run(words, cwd=state_dir.parent, check=True, capture_output=True)
    return config


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def is_origins(self):
        return "X-Origin" in self.headers

    def json(self):
        return json.loads(self.text)


def fetch(port, target="/", *, method="GET", body=None, source="127.0.0.1", tls_name=None, **headers):
    """With `tls_name` it speaks HTTPS. An address there sends no name, as in a browser."""
    server = "::1" if ":" in source else "127.0.0.1"
    headers = {"Host": "example.test"} | {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(http.client.HTTPConnection(server, port, 30, (source, 0))) as connection:
        if tls_name:
            connection.connect()
            connection.sock = ANY_CERTIFICATE.wrap_socket(connection.sock, server_hostname=tls_name)
        connection.request(method, target, body, headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())


def exchange(port, raw):
    """All that a server says to these bytes before it closes."""
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(raw)
        return connection.makefile("rb").read()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # a visitor who gave up waiting
            super().handle_error(*arguments)


class _Origin(BaseHTTPRequestHandler):
    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, body))
        if key := self.headers.get("Upgrade") == "websocket" and self.headers["Sec-WebSocket-Key"]:
            accept = base64.b64encode(hashlib.sha1(f"{key}{WEBSOCKET_GUID}".encode()).digest())
            self.wfile.write(WEBSOCKET_GREETING % accept)
            # Firefox may discard a message if the connection is cut straight after it.
            select.select([self.connection], [], [], 10)
            return
        if "slow" in self.path and self.command == "POST":
            self.server.hurry.wait(30)
        self.send_response(200)
        if "download" in self.path and self.command == "POST":
            self.send_header("Content-Disposition", "attachment; filename=answer.bin")
        if "cacheable" in self.path:
            self.send_header("Cache-Control", "public, max-age=600")
            self.send_header("CDN-Cache-Control", "max-age=600")
        self.send_header("Content-Type", "text/html")
        self.send_header("X-Origin", "yes")
        self.end_headers()
        self.wfile.write(ORIGINS_PAGE)

    def log_message(self, *arguments):
        pass


class Stack(ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.folder.chmod(0o755)  # nginx's workers are not root
        self.log, self.ban_log = self.folder / "access.log", self.folder / "ban.log"
        self.log.touch(0o600)
        self.more_logs = []
        self.gate, self.admin, self.https = self.free_port(), self.free_port(), self.free_port()
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def free_port(self):
        """Held, though not listened on, so that no other test is given it."""
        holder = self.enter_context(socket.socket(socket.AF_INET6))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("::", 0))
        return holder.getsockname()[1]

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(90)

    def rules(self, toml):
        """`toml` goes on from inside [http]."""
        return parse_rules(f"""
            gateway.state_dir = "{self.folder}/state"
            [http]
            listen = "127.0.0.1:{self.gate}"
            access_log = {json.dumps([str(self.log), *self.more_logs])}
            ban_log = "{self.ban_log}"
            {toml.replace("ADMIN", f'admin_listen = "127.0.0.1:{self.admin}"')}
        """)

    def start(self, toml=""):
        rules = self.rules(toml)
        self.decisions = DecisionService(rules, NoSets)
        self.web = WebService(rules, self.decisions)
        self.callback(self.stop)
        self.run(self.decisions.start())
        self.run(self.web.start())
        return self

    def stop(self):
        self.run(self.web.stop())
        self.run(self.decisions.stop())

    def reload(self, toml):
        self.run(self.web.apply(self.rules(toml)))
        self.run(self.decisions.apply(self.rules(toml)))

    def start_origin(self):
        server = self.enter_context(_Server(("127.0.0.1", 0), _Origin))
        self.seen = server.seen = []
        server.hurry = threading.Event()
        self.callback(server.hurry.set)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port

    def shipped_config(self, port, gate, origin, log):
        return shipped_config(port, gate, origin, log, self.folder / "state", self.https)

    def start_nginx(self, config=None):
        """`config` makes the inside of the http block from a port, the gate's, the origin's and the log."""
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "these tests need nginx"
        self.port, folder = self.free_port(), self.folder
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(f"""
            daemon off; pid {folder}/nginx.pid; error_log stderr; events {{ worker_connections 1000; }}
            http {{
                access_log off;
                {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
                {(config or self.shipped_config)(self.port, self.gate, self.start_origin(), self.log)}
            }}
        """)
        self.nginx = subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"])
        self.callback(self.nginx.wait)
        self.callback(self.nginx.terminate)
        wait_for(lambda: (folder / "nginx.pid").exists() or self.nginx.poll() is not None, "nginx to start")
        assert self.nginx.poll() is None
        return self

    def get(self, *target, **details):
        """Through nginx."""
        return fetch(self.port, *target, **details)

    def ask(self, ip="192.0.2.1", path="/", host="example.test", **details):
        """Straight to the gate."""
        described = {"X_Client_IP": ip, "X_Requested_Host": host, "X_Requested_Path": path}
        return fetch(self.gate, "/auth_request?private=yes", **described, **details)

    def wait_for_status(self, status, *request, **details):
        def has_it():
            with suppress(ConnectionError):
                return self.ask(*request, **details).status == status

        wait_for(has_it, f"the gate to answer {status}")

    def write_log(self, *lines):
        with self.log.open("ab") as file:
            file.write(b"".join(lines))

    def bans(self, path=None):
        path = path or self.ban_log
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def metric(self, name, *labels):
        (value,) = [each.value for each in self.web.metrics() if each[:2] == (name, labels)]
        return value
