"""What `Type=notify` and `WatchdogSec=` expect of a service. Outside systemd, nothing is sent."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping


class Notifier:
    def __init__(self, environment: Mapping[str, str], is_main: bool = True) -> None:
        self.is_main = is_main  # systemd listens only to the service's main process
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        meant_for_us = environment.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watched = meant_for_us and "WATCHDOG_USEC" in environment

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={status}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def give_way_to(self, pid: int) -> None:
        self._send(f"MAINPID={pid}")
        self.is_main = False

    async def alive(self) -> None:
        if self._watched:
            self._send("WATCHDOG=1")

    def _send(self, *lines: str) -> None:
        if self._address and self.is_main:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
