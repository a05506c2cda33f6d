"""Banjax's ban log: one JSON object a line."""

import json
import os
import stat
import time
from pathlib import Path
from typing import Any

from inline.decisions.model import DecisionType
from inline.decisions.static_lists import for_host
from inline.rules.http import HttpRules
from inline.web.gate.admin import BANJAX_NAMES
from inline.web.messages import BanRequest

MAX_BYTES = 64 << 20


class BanLog:
    def __init__(self, http: HttpRules, report_only: bool) -> None:
        self._http = http
        self._report_only = report_only
        self._unlogged = {name: site.disable_logging for site in http.site for name in site.names}

    def write(self, bans: list[tuple[BanRequest, DecisionType]], now: float) -> None:
        """Raises OSError."""
        if not (usual := self._http.ban_log):
            return
        entries = [self._entry(ban, kind, now) for ban, kind in bans]
        for disabled, path in enumerate((usual, self._http.ban_log_temp or Path(f"{usual}.tmp"))):
            if lines := [json.dumps(each) + "\n" for each in entries if each["disable_logging"] == disabled]:
                _append(path, "".join(lines).encode())

    def _entry(self, ban: BanRequest, kind: DecisionType, now: float) -> dict[str, Any]:
        return {
            "path": ban.path,
            "timestring": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)),
            "trigger": ban.penalty.trigger,
            "client_ua": ban.agent,
            "client_ip": ban.address,
            "rule_type": "regex" if ban.penalty.from_log else "failed_challenge",
            "client_request_method": ban.method,
            "http_request_scheme": "https",
            "client_request_host": ban.host,
            "action": BANJAX_NAMES[kind],
            "number_of_fails": 1 if ban.penalty.from_log else self._http.challenge.max_failures,
            "disable_logging": int(bool(for_host(self._unlogged, ban.host))),
        } | ({"report_only": True} if self._report_only else {})


def _append(path: Path, lines: bytes) -> None:
    """Opened each time, so logrotate need not signal. A link is refused: the folder may be nginx's."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with os.fdopen(os.open(path, flags, 0o640), "ab") as file:
        file.write(lines)
        file.flush()
        written = os.fstat(file.fileno())
    if stat.S_ISREG(written.st_mode) and written.st_size > MAX_BYTES:
        path.replace(f"{path}.1")
