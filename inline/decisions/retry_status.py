"""How the attempts at some work are going, for the log, `status` and the metrics."""

import logging

from inline.errors import InlineError
from inline.text import printable
from inline.throttle import Throttle

log = logging.getLogger(__name__)


class Attempts:
    def __init__(self, subject: str) -> None:
        self.failures = 0
        self.fault = ""  # why the last attempt failed
        self._subject = subject
        self._throttle = Throttle()

    def failed(self, error: InlineError) -> None:
        self.failures += 1
        self.fault = str(error)
        self.warn("fault", f"{error}; trying again")

    def succeeded(self) -> None:
        if self.fault:
            log.info("%s: working again", self._subject)
        self.fault = ""

    def warn(self, kind: str, details: str) -> None:
        if self._throttle.allows(kind):
            log.warning("%s: %s", self._subject, printable(details, 400))
