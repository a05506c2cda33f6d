"""Ways to see what a gateway's kernel does with decisions."""

import ipaddress

from inline.lab import plan

PORT = 7777


def gets_through(lab, source, to=None):
    """Whether a datagram from `source` arrives ahead of one from an address that is never blocked."""
    version, host = ipaddress.ip_address(source).version, to or lab.server
    target = (plan.SERVER if host is lab.server else plan.GATEWAY_WAN).of(version)
    with host.listen(target, PORT, udp=True, timeout=30) as listener:
        for address in (source, plan.CLIENT.of(version)):
            with lab.client.connect(target, PORT, source=address, udp=True) as sender:
                sender.send(b"?")
        return listener.recvfrom(1)[1][0] == source


def timeouts(lab, kind):
    """The members of the allow or block sets, each with its seconds left; 0 is for ever.

    The NAT64 form of each IPv4 member is left out.
    """
    saved = "".join(lab.gateway.run("ipset", "save", f"inline-{kind}{version}").stdout for version in (4, 6))
    members = (words for words in map(str.split, saved.splitlines()) if words[0] == "add")
    return {words[2]: int(words[4]) for words in members if not words[2].startswith("64:ff9b:")}


def write_list(lab, count):
    """A block list, half of each family."""
    firsts = (ipaddress.ip_address("240.0.0.0"), ipaddress.ip_address("2001:db8:9000::"))
    path = lab.folder / "list.txt"
    path.write_text("".join(f"{firsts[number % 2] + number}\n" for number in range(count)))
    return path
