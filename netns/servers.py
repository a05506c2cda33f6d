"""Real servers in a lab host. None is given a reason to call out, and the lab has no way out."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import dns.message

from inline.lab import plan
from netns.zones import SIGNED, UNSIGNED, write_zones

SLOW_CAPACITY = 150
BEHIND_DNSDIST = 5353


def dig(host, *words, server=plan.SERVER.v4):
    """What `dig` prints. It asks once, without a cookie, unless the words say otherwise."""
    defaults = ("-r", "+norecurse", "+nocookie", "+tries=1", "+time=3")
    return host.run("dig", *defaults, f"@{server}", *words, check=False).stdout


def start_bind(host, *, port=53, signed=False, limit=None, options="", zone_options="", extra=""):
    """BIND. Here and below, the server's own rate limiting is off unless `limit` gives a [dns] table."""
    folder = folder_for(host, "bind")
    zones = write_zones(folder, signed)
    if limit:
        options += f"""rate-limit {{
            responses-per-second {limit.responses_per_second}; slip {limit.slip}; window {limit.window};
        }};"""
    (folder / "named.conf").write_text(
        f"""
        options {{
            directory "{folder}"; pid-file none; session-keyfile none;
            listen-on port {port} {{ any; }}; listen-on-v6 port {port} {{ any; }};
            recursion no; dnssec-validation no; notify no; max-udp-size 4096;
            {options}
        }};
        controls {{ }};
        logging {{ category rate-limit {{ null; }}; category query-errors {{ null; }}; }};
        {extra}
        """
        + "".join(
            f'zone "{origin}" {{ type primary; file "{path}"; {zone_options} }};\n'
            for origin, path in zones.items()
        )
    )
    return _serving(
        host, host.start(_program("named", folder), "-g", "-n1", "-c", folder / "named.conf"), zones, port
    )


def start_slow_bind(host):
    """BIND, as if it could take only `SLOW_CAPACITY` UDP queries a second on any machine."""
    start_bind(host)
    queries = "-A INPUT -p udp --dport 53 -m length --length 49:65535"  # not the emptied ones
    host.iptables(f"{queries} -m limit --limit {SLOW_CAPACITY}/s --limit-burst 40 -j ACCEPT")
    host.iptables(f"{queries} -j DROP")


def start_nsd(host, *, signed=False, limit=None, cookie_secret=None):
    folder = folder_for(host, "nsd")
    zones = write_zones(folder, signed)
    rate = limit.responses_per_second if limit else 0
    addresses = plan.SERVER if host.name == "server" else (plan.GATEWAY_LAN.v4, "127.0.0.1")
    cookies = f'answer-cookie: yes cookie-secret: "{cookie_secret}"' if cookie_secret else ""
    (folder / "nsd.conf").write_text(
        f"""
        server:
            ip-address: {addresses[0]}
            ip-address: {addresses[1]}
            username: ""
            database: ""
            pidfile: ""
            zonelistfile: {folder}/zones
            xfrdfile: {folder}/transfers
            xfrdir: {folder}
            ipv4-edns-size: 4096
            ipv6-edns-size: 4096
            {cookies}
            rrl-ratelimit: {rate}
            rrl-whitelist-ratelimit: {rate}
            rrl-slip: {limit.slip if limit else 2}
        remote-control:
            control-enable: no
        """
        + "".join(f"zone:\n name: {origin}\n zonefile: {path}\n" for origin, path in zones.items())
    )
    return _serving(host, host.start("nsd", "-d", "-c", folder / "nsd.conf"), zones, 53)


def start_knot(host, *, signed=False, limit=None, cookie_secret=None, signs_online=False):
    folder = folder_for(host, "knot")
    zones = write_zones(folder, signed)
    modules = {}
    if cookie_secret:
        modules["mod-cookies"] = {"secret": f"0x{cookie_secret}"}
    if limit:
        modules["mod-rrl"] = {"rate-limit": limit.responses_per_second, "slip": limit.slip}
    lines = [
        "server:",
        f"  listen: [{', '.join(plan.SERVER)}]",
        f"  rundir: {folder}",
        "  udp-max-payload: 4096",
        *(f"  {kind}-workers: 1" for kind in ("udp", "tcp", "background")),
        "log:\n  - target: stderr\n    any: warning",
        f"database:\n  storage: {folder}",
    ]
    for module, settings in modules.items():
        lines += [f"{module}:", "  - id: lab", *(f"    {key}: {value}" for key, value in settings.items())]
    lines += ["template:", "  - id: default", *(f"    global-module: {module}/lab" for module in modules)]
    lines += ["    module: mod-onlinesign"] * signs_online
    lines += ["zone:", *(f"  - domain: {origin}\n    file: {path}" for origin, path in zones.items())]
    (folder / "knot.conf").write_text("\n".join([*lines, ""]))
    return _serving(host, host.start("knotd", "-c", folder / "knot.conf"), zones, 53)


def start_dnsdist(host, *, limit):
    """dnsdist in front of BIND. A prefix's UDP queries past the limit are truncated or dropped."""
    start_bind(host, port=BEHIND_DNSDIST)
    folder = folder_for(host, "dnsdist")
    (folder / "dnsdist.conf").write_text(
        f"""
        setSecurityPollSuffix("")
        setLocal("{plan.SERVER.v4}:53")
        setACL({{"0.0.0.0/0"}})
        newServer({{address = "127.0.0.1:{BEHIND_DNSDIST}"}}):setUp()
        addAction(TCPRule(true), AllowAction())
        addAction(NotRule(MaxQPSIPRule({limit.responses_per_second}, 24, 56)), AllowAction())
        addAction(ProbaRule(1 / {limit.slip}), TCAction())
        addAction(AllRule(), DropAction())
        """
    )
    process = host.start("dnsdist", "--supervised", "--disable-syslog", "-C", folder / "dnsdist.conf")
    return _serving(host, process, [UNSIGNED], 53)


def start_unbound(host, source, upstream=plan.SERVER.v4, listen="127.0.0.1"):
    """A resolver with no cache that asks from `source`. `upstream` stands in for the root as well."""
    folder = folder_for(host, "unbound")
    (folder / "unbound.conf").write_text(
        f"""
        server:
            interface: {listen}
            outgoing-interface: {source}
            username: ""
            chroot: ""
            directory: {folder}
            pidfile: ""
            use-syslog: no
            log-servfail: yes
            module-config: iterator
            access-control: 0.0.0.0/0 allow
            cache-max-ttl: 0
            cache-max-negative-ttl: 0
            local-zone: test. nodefault
        """
        + "".join(f"stub-zone:\n name: {zone}\n stub-addr: {upstream}\n" for zone in (".", UNSIGNED, SIGNED))
    )
    process = host.start(_program("unbound", folder), "-d", "-c", folder / "unbound.conf")
    process.wait_until(lambda: "start of service" in process.log, "Unbound to start")
    return process


def start_nginx(host, http=None, *, port=80, main=""):
    """nginx, with `http` as the inside of its http block. By default it answers "hello" on `port`."""
    folder = folder_for(host, "nginx")
    http = http or f'server {{ listen {port}; listen [::]:{port}; return 200 "hello\\n"; }}'
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        f"""
        daemon off; pid {folder}/nginx.pid; error_log stderr; {main}
        events {{ worker_connections 4000; }}
        http {{
            access_log off;
            {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            {http}
        }}
        """
    )
    process = host.start("nginx", "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf")
    # nginx writes this file once it has bound its ports.
    process.wait_until((folder / "nginx.pid").exists, "nginx to listen")
    return process


def folder_for(host, name):
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=host.folder))
    folder.chmod(0o755)
    return folder


def _program(name, folder):
    """An AppArmor profile keeps the installed program out of the lab's folder, so the drills run a copy."""
    installed = shutil.which(name)
    has_profile = installed and Path(f"/etc/apparmor.d/usr.sbin.{name}").exists()
    return shutil.copy(installed, folder) if has_profile else name


def _serving(host, process, zones, port):
    address = plan.SERVER.v4 if host.name == "server" else "127.0.0.1"

    def answers(origin):
        with suppress(OSError), host.connect(address, port, udp=True, timeout=0.2) as sock:
            sock.send(dns.message.make_query(origin, "SOA").to_wire())
            return dns.message.from_wire(sock.recv(4096)).answer

    process.wait_until(lambda: all(map(answers, zones)), "the server to load its zones")
    return process
