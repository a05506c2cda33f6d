"""Loads the BPF program, or says why that cannot be done."""

from pathlib import Path
from typing import NamedTuple

from inline.engine.dns.rate_limiter import SLIP_COUNTERS
from inline.engine.tcp.syn_cache import buckets_for
from inline.errors import InlineError
from inline.kernel.firewall.address_sets import MAX_ENTRIES
from inline.kernel.xdp.layout import FIRST_FREE_COUNTER, MAX_ROWS
from inline.kernel.xdp.libbpf import LIBRARY, ObjectFile
from inline.rules import Rules
from inline.rules.tcp import TcpRules

OBJECT_FILE = Path(__file__).with_name("plain.bpf")
MAX_LEASES = 256  # for SYNs and for DNS questions
MAX_PLACES = 1 << 15  # that those take in the maps
MAX_COUNTERS = FIRST_FREE_COUNTER + 2 * (MAX_ROWS + MAX_LEASES)
MAX_SAMPLES = 2048


class Loaded(NamedTuple):
    file: ObjectFile
    buckets: int  # of its SYN cache


def load(rules: Rules) -> Loaded:
    tcp = rules.tcp or TcpRules()
    sizes = {
        **dict.fromkeys(("the_settings", "peers", "filters", "unsampled"), 1),
        **dict.fromkeys(("blocked", "spared"), 4 * MAX_ENTRIES),
        "known_good": 2 * tcp.known_good_size,  # and as many proven DNS clients
        **dict.fromkeys(("services", "questions"), 2 * MAX_PLACES),
        "slip_counters": SLIP_COUNTERS,
        **dict.fromkeys(("counters", "repeats_booked"), MAX_COUNTERS),
        "samples": MAX_SAMPLES,
        "syn_cache": buckets_for(tcp.syn_retry_table_size),
    }
    if not OBJECT_FILE.exists():
        raise InlineError("this Inline was built without the program, which takes clang and libbpf-dev")
    try:
        return Loaded(ObjectFile(OBJECT_FILE, sizes), sizes["syn_cache"])
    except PermissionError:
        raise InlineError("loading the program takes CAP_BPF, CAP_PERFMON and the bpf system call") from None
    except OSError as error:
        if error.errno is None:
            raise InlineError(f"{LIBRARY} is not installed; it is in the package libbpf1") from None
        raise InlineError(
            f"the kernel refused the program, which takes Linux 5.18: {error.strerror}"
        ) from None
