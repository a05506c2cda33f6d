"""The control socket and the metrics endpoint, over real sockets."""

import asyncio
import json
import socket
import stat

import pytest

from inline.daemon import find_daemon
from inline.daemon.control_client import DaemonInfo, NotRunningError, ask
from inline.daemon.control_server import ControlServer
from inline.daemon.find_daemon import find_state_dir
from inline.daemon.http_server import MAX_CLIENTS
from inline.daemon.metrics_server import serving_metrics
from inline.errors import BadInputError, InlineError
from inline.metrics import TABLE_EVICTIONS
from inline.rules.values import Endpoint


async def echo(word):
    return {"word": word}


async def crash():
    raise KeyError("oops")


def while_serving(state_dir, client):
    async def main():
        async with ControlServer(state_dir, {"echo": echo, "crash": crash}):
            return await asyncio.to_thread(client)

    return asyncio.run(main())


def test_socket_is_private_works_in_a_deep_folder_and_is_removed(tmp_path):
    folder = tmp_path / ("deep" * 40)
    answer, mode = while_serving(
        folder, lambda: (ask(folder, "echo", word="hi"), (folder / "control.sock").stat().st_mode)
    )
    assert (answer, stat.S_IMODE(mode)) == ({"word": "hi"}, 0o600)
    with pytest.raises(NotRunningError, match="not running"):
        ask(folder, "echo", word="hi")


@pytest.mark.parametrize(
    ("command", "error", "words"),
    [
        ("dance", BadInputError, "no command dance"),
        ("echo", BadInputError, "missing a required argument"),
        ("crash", InlineError, "failed with KeyError"),
    ],
)
def test_bad_command_gets_one_clear_error(tmp_path, command, error, words):
    with pytest.raises(error, match=words):
        while_serving(tmp_path, lambda: ask(tmp_path, command))


@pytest.mark.parametrize("line", [b"\n", b"[]\n", b"\xff\n", b'{"command": "echo", "arguments": 3}\n'])
def test_garbage_is_told_what_a_request_looks_like(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)

    def client():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("control.sock")
            connection.sendall(line)
            return json.loads(connection.recv(4096))

    assert "a request is one line" in while_serving(tmp_path, client)["error"]


def test_second_server_leaves_the_first_ones_socket_alone(tmp_path):
    def client():
        with pytest.raises(InlineError, match="another Inline is using"):
            while_serving(tmp_path, None)
        return ask(tmp_path, "echo", word="still here")

    assert while_serving(tmp_path, client) == {"word": "still here"}


@pytest.mark.parametrize(
    "text",
    [
        '[gateway]\nstate_dir = "/srv/x"\nworkers = "many"',
        "[gateway]\n  state-dir = '/srv/x'  # here\n[dnss]\n",
        'gateway = { state_dir = "/srv/x" }',
    ],
)
def test_state_dir_is_found_in_a_broken_file(tmp_path, text):
    (tmp_path / "rules.toml").write_text(text)
    assert str(find_state_dir(tmp_path / "rules.toml")) == "/srv/x"


def test_the_daemon_says_where_it_is_when_the_file_is_not_even_toml(tmp_path, monkeypatch):
    (tmp_path / "rules.toml").write_text("[dns\n")
    monkeypatch.setattr(
        find_daemon, "running_daemon", lambda: DaemonInfo(1, tmp_path / "state", tmp_path / "other.toml")
    )
    assert find_state_dir(tmp_path / "rules.toml") == tmp_path / "state"


def scrape(request, idle_clients=0):
    async def gather():
        return [TABLE_EVICTIONS.sample(3, 'a"b')]

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            listen = Endpoint(*probe.getsockname())
        async with serving_metrics(listen, gather):
            idle = [await asyncio.open_connection(*listen) for _ in range(idle_clients)]
            reader, writer = await asyncio.open_connection(*listen)
            writer.write(request + b" HTTP/1.1\r\nHost: x\r\n\r\n")
            response = await reader.read()
            for _, each in [*idle, (reader, writer)]:
                each.close()
            return response.decode()

    return asyncio.run(main())


def test_idle_connections_do_not_lock_prometheus_out():
    response = scrape(b"GET /metrics?x=1", idle_clients=2 * MAX_CLIENTS)
    assert response.startswith("HTTP/1.1 200 OK")
    assert response.endswith('counter\ninline_table_evictions_total{table="a\\"b"} 3.0\n')


@pytest.mark.parametrize(("request_line", "code"), [(b"GET /x", 404), (b"POST /metrics", 405)])
def test_other_requests_are_refused(request_line, code):
    assert scrape(request_line).startswith(f"HTTP/1.1 {code} ")
