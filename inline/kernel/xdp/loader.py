"""Loads the XDP program, or says why that cannot be done."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inline.engine.dns.rate_limiter import SLIP_COUNTERS
from inline.engine.tcp.syn_cache import buckets_for
from inline.errors import InlineError
from inline.kernel.firewall.address_sets import MAX_ENTRIES
from inline.kernel.xdp.layout import FIRST_FREE_COUNTER, MAX_ROWS
from inline.kernel.xdp.libbpf import LIBRARY, Program
from inline.rules import Rules
from inline.rules.tcp import TcpRules

WITH_CONNTRACK, PLAIN = (Path(__file__).with_name(name) for name in ("conntrack.bpf", "plain.bpf"))
MAX_SERVICES = 256
MAX_COUNTERS = FIRST_FREE_COUNTER + 2 * (MAX_ROWS + MAX_SERVICES)
MAX_SAMPLES = 2048
NO_CONNTRACK = (
    "the program cannot ask conntrack, so automatic filters stay in the chains; asking takes Linux 6.0"
    " with BTF, and CAP_SYS_ADMIN where conntrack is a module"
)


class Loaded(NamedTuple):
    program: Program
    asks_conntrack: bool
    buckets: int  # of its SYN cache


def load(rules: Rules) -> Loaded:
    tcp = rules.tcp or TcpRules()
    sizes = {
        **dict.fromkeys(("settings", "filters", "unsampled"), 1),
        **dict.fromkeys(("blocked", "spared"), 4 * MAX_ENTRIES),
        "known_good": 2 * tcp.known_good_size,  # and as many proven DNS clients
        **dict.fromkeys(("services", "questions"), MAX_SERVICES),
        "slip_counters": SLIP_COUNTERS,
        "counters": MAX_COUNTERS,
        "samples": MAX_SAMPLES,
        "syn_cache": buckets_for(tcp.syn_retry_table_size),
    }
    if not PLAIN.exists():
        raise InlineError("this Inline was built without the program, which takes clang and libbpf-dev")
    with suppress(OSError):
        return Loaded(Program(WITH_CONNTRACK, sizes), True, sizes["syn_cache"])
    try:
        return Loaded(Program(PLAIN, sizes), False, sizes["syn_cache"])
    except PermissionError:
        raise InlineError("loading the program takes CAP_BPF, CAP_PERFMON and the bpf system call") from None
    except OSError as error:
        if error.errno is None:
            raise InlineError(f"{LIBRARY} is not installed; it is in the package libbpf1") from None
        raise InlineError(
            f"the kernel refused the program, which takes Linux 5.18: {error.strerror}"
        ) from None
