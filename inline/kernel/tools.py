"""Running iptables and ipset, and turning their complaints into one line that names the cause."""

import os
import re
import shutil
import subprocess

from inline.errors import InlineError
from inline.text import printable

# A user's PATH often lacks these, and then the fault to report is privilege, not a missing package.
SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")
PACKAGES = {"ipset": "ipset", "ip": "iproute2", "nft": "nftables"}
TIMEOUT_SECONDS = 30
NEEDS_ROOT = "changing or reading the firewall needs root, or CAP_NET_ADMIN and CAP_NET_RAW; try sudo"

REFUSED = re.compile(r"Permission denied|Operation not permitted|must be root")
NO_EXTENSION = re.compile(r"Extension (\w+) (?:revision \d+|is) not supported|load (?:match|target) `(\w+)'")
NO_TABLE = re.compile(r"initialize (?:\w+ )?table [`'](\w+)'")
TAKEN_HOOK = re.compile(r"CHAIN_ADD failed \(Operation not supported\): chain (\w+)")
NO_SUBSYSTEM = re.compile(r"Protocol not supported|set type not supported|Cannot open session to kernel")


class LeftoverError(InlineError):
    """Another tool's rule uses a chain or a set of ours, which has been emptied but cannot be removed."""


def find_tool(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join((os.environ.get("PATH", os.defpath), *SYSTEM_FOLDERS)))


def run(tool: str, *arguments: str, script: str = "") -> str:
    """The tool's output, given `script` as its input."""
    path = find_tool(tool)
    if path is None:
        raise InlineError(f"{tool} is not installed; install the {PACKAGES.get(tool, 'iptables')} package")
    try:
        done = subprocess.run(
            [path, *arguments],
            input=script,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            env={**os.environ, "LC_ALL": "C"},
            # Ctrl-C at the terminal must not cut a change to the ruleset short.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise InlineError(f"{tool} did not finish within {TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise InlineError(f"{path} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise InlineError(diagnose(tool, done.stderr))
    return done.stdout


def diagnose(tool: str, complaint: str) -> str:
    if REFUSED.search(complaint):
        return NEEDS_ROOT
    if found := NO_EXTENSION.search(complaint):
        name = found[1] or found[2]
        modules = f"the kernel's netfilter modules (xt_{name}; on RHEL, in kernel-modules-extra)"
        return f"{tool} has no `{name}` extension here; install {modules}"
    if found := NO_TABLE.search(complaint):
        module = f"{tool.partition('s')[0]}_{found[1]}"
        return f"the kernel has no `{found[1]}` table; load the {module} module, or switch to iptables-nft"
    if found := TAKEN_HOOK.search(complaint):
        return (
            f"a native nftables chain named {found[1]}, in a table that {tool} uses, has another type or"
            " priority than iptables gives it; rename that chain"
        )
    if NO_SUBSYSTEM.search(complaint):
        return f"the kernel does not support {tool}; install its netfilter modules"
    return f"{tool} failed: {printable(' '.join(complaint.split()), 300) or 'it gave no reason'}"
