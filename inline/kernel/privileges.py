"""Linux capabilities: what the daemon needs, and what a worker gives up."""

import ctypes
import os
import signal
from enum import IntEnum

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PIDFD_OPEN = 434  # the system call
CAPABILITY_VERSION_3 = 0x20080522
CAPABILITY_BITS = 64

_libc = ctypes.CDLL(None, use_errno=True)


class Capability(IntEnum):
    NET_ADMIN = 12
    NET_RAW = 13


def holds(capability: Capability) -> bool:
    return bool(_current()[0] >> capability & 1)


def keep_only(*kept: Capability) -> None:
    """Give up every other capability for good: not even running a program as root brings one back."""
    for capability in set(range(CAPABILITY_BITS)) - set(kept):
        # Refused without CAP_SETPCAP, in which case no_new_privs does the same job.
        _prctl(PR_CAPBSET_DROP, capability)
    _check(_prctl(PR_SET_NO_NEW_PRIVS, 1))
    mask = sum(1 << capability for capability in kept) & _current()[1]
    _check(_libc.capset(_header(), (ctypes.c_uint32 * 6)(mask, mask)))


def die_with_parent() -> None:
    """SIGKILL ends even a stopped process, which would never see its socket close."""
    _check(_prctl(PR_SET_PDEATHSIG, signal.SIGKILL))


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, and not init's."""
    _check(_prctl(PR_SET_CHILD_SUBREAPER, 1))


def watch_process(pid: int) -> int:
    """A descriptor that is readable once it has ended. conda's builds of Python lack `os.pidfd_open`."""
    descriptor: int = _libc.syscall(PIDFD_OPEN, pid, 0)
    _check(min(descriptor, 0))
    return descriptor


def name_process(name: str) -> None:
    """Set the name that `ps` and `top` show."""
    _libc.prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def _current() -> ctypes.Array[ctypes.c_uint32]:
    """Effective, permitted and inheritable, for the low and then the high 32 capabilities."""
    sets = (ctypes.c_uint32 * 6)()
    _check(_libc.capget(_header(), sets))
    return sets


def _header() -> ctypes.Array[ctypes.c_uint32]:
    return (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)


def _prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
