"""Three hosts in a row, with no link to this machine and no default route. `plan` has the diagram."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from inline.lab import cleanup, plan
from inline.lab.host import Host
from inline.lab.plan import Pair

SETTINGS = {
    "net.ipv4.conf.all.rp_filter": 0,
    "net.ipv4.conf.default.rp_filter": 0,
    "net.ipv6.conf.default.accept_dad": 0,
    "net.ipv6.conf.default.router_solicitations": 0,
    # IPv6 refuses to bind to an address that is held only by a route.
    "net.ipv6.ip_nonlocal_bind": 1,
}


class Lab:
    """Use as a context manager. Whatever runs inside is killed when it closes, or when this process dies.

    `spares` names more hosts, which have no link until the caller gives them one.
    """

    def __init__(self, mtu: int = 1500, spares: tuple[str, ...] = ()) -> None:
        with ExitStack() as undo:
            scratch = tempfile.TemporaryDirectory(prefix="inline-lab-", ignore_cleanup_errors=True)
            self.folder = Path(undo.enter_context(scratch))
            self.folder.chmod(0o755)  # Servers drop root, and must still read their files.
            self.client = self._host("client", undo)
            self.gateway = self._host("gateway", undo)
            self.server = self._host("server", undo)
            self.spares = [self._host(name, undo) for name in spares]
            undo.callback(self._finish_cleanup, self._start_cleanup())
            self._wire(mtu)
            self._undo = undo.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._undo.close()

    @property
    def hosts(self) -> tuple[Host, ...]:
        return self.client, self.gateway, self.server, *self.spares

    def dnat(self, port: int, server_port: int | None = None) -> Pair:
        """Forward a TCP and UDP port of the gateway to the server. Returns the address for clients."""
        inner = Pair(plan.SERVER.v4, f"[{plan.SERVER.v6}]")
        for tool, public, server in zip(("iptables", "ip6tables"), plan.GATEWAY_WAN, inner, strict=True):
            for protocol in ("tcp", "udp"):
                self.gateway.run(
                    f"{tool} -w -t nat -A PREROUTING -d {public} -p {protocol} --dport {port}"
                    f" -j DNAT --to-destination {server}:{server_port or port}"
                )
        return plan.GATEWAY_WAN

    def _host(self, name: str, undo: ExitStack) -> Host:
        host = Host(name, self.folder)
        undo.callback(os.close, host.namespace)
        return host

    def _start_cleanup(self) -> subprocess.Popen[bytes]:
        namespaces = [host.namespace for host in self.hosts]
        arguments = [str(word) for word in (os.getpid(), self.folder, *namespaces)]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", cleanup.__file__, *arguments],
            stdin=subprocess.PIPE,
            pass_fds=namespaces,
            start_new_session=True,
        )

    def _finish_cleanup(self, process: subprocess.Popen[bytes]) -> None:
        process.communicate()
        for host in self.hosts:
            for child in host.processes:
                child.kill()
                child.wait()

    def _wire(self, mtu: int) -> None:
        for host in self.hosts:
            for name, value in SETTINGS.items():
                host.sysctl(name, value)
        self.gateway.sysctl("net.ipv4.ip_forward", 1)
        self.gateway.sysctl("net.ipv6.conf.all.forwarding", 1)
        _ip(
            self.gateway,
            *_cable("wan", self.client, mtu),
            *_cable("lan", self.server, mtu),
            *_interface("wan", plan.GATEWAY_WAN, plan.CLIENT, plan.HOST_MAC, plan.CLIENT_RANGES),
            *_interface("lan", plan.GATEWAY_LAN, plan.SERVER, plan.HOST_MAC, plan.SERVER_RANGES),
        )
        _ip(
            self.client,
            *_interface("eth0", plan.CLIENT, plan.GATEWAY_WAN, plan.GATEWAY_MAC, plan.SERVER_RANGES, "local"),
            *(f"route add local {network} dev lo" for network in plan.CLIENT_RANGES),
        )
        _ip(
            self.server,
            *_interface("eth0", plan.SERVER, plan.GATEWAY_LAN, plan.GATEWAY_MAC, plan.CLIENT_RANGES, "local"),
            *(f"route add local {network} dev lo" for network in plan.SERVER_RANGES),
        )
        for tool, network in zip(("iptables", "ip6tables"), plan.SILENT, strict=True):
            self.client.run(f"{tool} -w -t raw -A PREROUTING -d {network} -j DROP")
        # The kernel brings a new link up lazily, within a second, unless somebody asks after it.
        _ip(self.gateway, "link show wan", "link show lan")
        for host in (self.client, self.server):
            _ip(host, "link show eth0")


def _ip(host: Host, *commands: str) -> None:
    host.run("ip -batch -", input="\n".join(("link set lo up", *commands, "")))


def _cable(name: str, far: Host, mtu: int) -> list[str]:
    namespace = f"/proc/{os.getpid()}/fd/{far.namespace}"
    return [
        f"link add {name} address {plan.GATEWAY_MAC} mtu {mtu} type veth"
        f" peer name eth0 address {plan.HOST_MAC} mtu {mtu} netns {namespace}"
    ]


def _interface(
    name: str, own: Pair, peer: Pair, peer_mac: str, beyond: tuple[str, ...], table: str = "main"
) -> list[str]:
    """Address a link and route through it. Only routes in the `local` table can override a held range."""
    commands = [f"link set {name} up"]
    for address, neighbour in zip(own, peer, strict=True):
        commands += [
            f"address add {address} dev {name}" + " nodad" * (":" in address),
            f"route add {neighbour} dev {name} table {table}",
            f"neighbour add {neighbour} lladdr {peer_mac} dev {name} nud permanent",
        ]
    for network in beyond:
        via = peer.v6 if ":" in network else peer.v4
        commands.append(f"route add {network} via {via} dev {name} onlink table {table}")
    return commands
