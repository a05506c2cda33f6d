"""A scenario is a function that sets up a fresh lab, and returns how many honest clients were served."""

import importlib
import pkgutil
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from inline.lab.network import Lab
from netns.harm import scenarios

TOLERANCE = 2  # percentage points


class Kind(Enum):
    TURNED = "A defence turned on real clients"
    FILTERED = "An automatic filter that catches real clients"
    KERNEL_TABLE = "A kernel table that a flood fills"
    OVERLOAD = "Overload that never fails open"
    MISTAKEN = "Honest clients taken for a flood"
    REORDERED = "Queueing that reorders a connection"
    STATE_LOST = "State lost at a bad time"
    CONTROL_TRAFFIC = "A block that cuts control traffic"
    SHARED_PREFIX = "One prefix that holds many customers"
    REPORT_ONLY = "Report-only that drops"


class Served(NamedTuple):
    served: int
    tried: int

    @property
    def percent(self):
        return 100 * self.served / self.tried

    def __str__(self):
        return f"{self.served:,} of {self.tried:,}"


class Scenario(NamedTuple):
    function: Callable
    kind: Kind
    is_quick: bool
    rescues: bool

    @property
    def name(self):
        return self.function.__name__

    @property
    def summary(self):
        return self.function.__doc__.splitlines()[0]

    def is_failed(self, without, with_inline):
        return with_inline.percent < (100 if self.rescues else without.percent) - TOLERANCE

    def run(self, kind=None):
        """`kind` is `Inline` or a subclass, or None for a bare gateway."""
        with Lab() as lab:

            def protect(rules, *options):
                return kind(lab.gateway, rules).start(*options) if kind else None

            try:
                return Served(*self.function(lab, protect))
            except Exception as error:
                error.add_note(logs_of(lab))
                raise


_declared: dict[str, Scenario] = {}


def scenario(kind, *, quick=False, rescues=False):
    """Declares `function(lab, protect) -> (served, tried)`, whose docstring's first line goes in the table.

    `protect(rules, *options)` starts Inline and returns it. On the bare gateway it returns None.
    One scenario of each kind is `quick`, and runs in `make test` too.
    Where a bare gateway serves next to nobody, Inline could not do worse, so it `rescues`: it must serve all.
    """

    def declare(function):
        assert function.__name__ not in _declared, f"two scenarios are named {function.__name__}"
        _declared[function.__name__] = Scenario(function, kind, quick, rescues)
        return function

    return declare


def all_scenarios():
    for module in pkgutil.iter_modules(scenarios.__path__):
        importlib.import_module(f"{scenarios.__name__}.{module.name}")
    return sorted(_declared.values(), key=lambda each: list(Kind).index(each.kind))


def logs_of(lab):
    processes = (process for host in lab.hosts for process in host.processes)
    return "\n".join(f"--- {process.log_path.name}\n{process.log[-4000:]}" for process in processes)
