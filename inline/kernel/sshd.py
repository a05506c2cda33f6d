"""The ports on which this host's SSH server listens."""

import re
from contextlib import suppress
from pathlib import Path

USUAL_PORT = 22
SETTINGS = ("sshd_config", "sshd_config.d/*.conf")
PORT = re.compile(r"(?im)^[ \t]*(?:Port[ \t=]+|ListenAddress[ \t=]+(?:[^\s:]+|\[\S+\]):)(\d{1,5})\b")


def ssh_ports(folder: Path = Path("/etc/ssh")) -> frozenset[int]:
    """The usual one is always among them, since another server than OpenSSH may have it."""
    ports = {USUAL_PORT}
    for path in (path for pattern in SETTINGS for path in folder.glob(pattern)):
        with suppress(OSError):
            ports.update(map(int, PORT.findall(path.read_text(errors="replace"))))
    return frozenset(port for port in ports if 0 < port < 65536)
