"""What this host knows about itself: its addresses, and where its operator is logged in from."""

import os
import pwd
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from inline.decisions.prefix import BITS, Prefix
from inline.kernel.netlink import ATTRIBUTE, MESSAGE, message, parts
from inline.text import printable

RTM_NEWADDR, RTM_GETADDR = 20, 22
DUMP_REQUEST = 0x301
IFA_ADDRESS, IFA_LOCAL = 1, 2
ADDRESS_HEADER_BYTES = 8
SSH_SERVERS = ("sshd", "dropbear")
MAX_ANCESTORS = 64


def own_addresses() -> frozenset[Prefix]:
    """The address of every interface. Raises OSError."""
    found: set[Prefix] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as route:
        route.settimeout(5)
        route.send(message(RTM_GETADDR, DUMP_REQUEST, bytes(ADDRESS_HEADER_BYTES)))
        while True:
            for kind, body in parts(route.recv(1 << 16), MESSAGE):
                if kind != RTM_NEWADDR:
                    return frozenset(found)
                attributes = dict(parts(body[ADDRESS_HEADER_BYTES:], ATTRIBUTE))
                # On a point-to-point link, IFA_ADDRESS is the far end.
                packed = attributes.get(IFA_LOCAL) or attributes.get(IFA_ADDRESS, b"")
                if version := {4: 4, 16: 6}.get(len(packed)):
                    found.add(Prefix(version, int.from_bytes(packed), BITS[version]))


def ssh_client(environment: Mapping[str, str] = os.environ, proc: Path = Path("/proc")) -> Prefix | None:
    """The address that the caller's SSH connection comes from."""
    with suppress(ValueError):
        return Prefix.parse(ssh_connection(environment, proc).partition(" ")[0].partition("%")[0])
    return None


def ssh_connection(environment: Mapping[str, str] = os.environ, proc: Path = Path("/proc")) -> str:
    """The client's address and port, perhaps the server's address, and the server's port; or nothing."""
    return environment.get("SSH_CONNECTION") or environment.get("SSH_CLIENT") or _before_sudo(proc)


def operator() -> str:
    """Who runs this command, as the log names them: the account behind `sudo`, and where it is logged in."""
    name = f"user {os.getuid()}"
    with suppress(KeyError):
        name = os.getenv("SUDO_USER") or os.getenv("DOAS_USER") or pwd.getpwuid(os.getuid())[0]
    client = ssh_client()
    return printable(name, 64) + (f" from {client}" if client else "")


def _before_sudo(proc: Path) -> str:
    """`sudo` and `su` clear the environment, but the process that the SSH server started still has it."""
    child = proc / "self"
    with suppress(OSError):
        for _ in range(MAX_ANCESTORS):
            parent = proc / (child / "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
            if (parent / "comm").read_text(errors="replace").startswith(SSH_SERVERS):
                found = re.search(rb"(?:^|\0)SSH_CONNECTION=([^\0]*)", (child / "environ").read_bytes())
                return found[1].decode(errors="replace") if found else ""
            child = parent
    return ""
