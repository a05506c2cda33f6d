"""Whether this host is an IPVS director. IPVS takes its packets past conntrack and past Inline's chains."""

from inline.kernel.firewall import iptables

UNSUPPORTED = (
    "this host is an IPVS director: its virtual services are not protected,"
    " and [tcp] and [floods] can take their real clients for a flood"
)
ADVICE = "leave [tcp] and [floods] out of the rules, or run Inline on a router in front of the director"


def is_director() -> bool:
    try:
        lines = (iptables.PROC_NET / "ip_vs").read_text().splitlines()
    except OSError:
        return False
    return any(line.startswith(("TCP ", "UDP ", "SCTP ", "FWM ")) for line in lines)
