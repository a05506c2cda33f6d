"""The `[dashboard]` table."""

from ipaddress import ip_address

from pydantic import field_validator

from inline.rules.section import Section, key
from inline.rules.values import Endpoint, Listen


class DashboardRules(Section):
    listen: Listen = key(Endpoint("127.0.0.1", 9154), "Where the page is served; a loopback address.")

    @field_validator("listen")
    @classmethod
    def _is_loopback(cls, listen: Endpoint) -> Endpoint:
        if not ip_address(listen.host).is_loopback:
            raise ValueError(
                "must be a loopback address, because the page has no password;"
                f" from elsewhere, use `ssh -L {listen.port}:127.0.0.1:{listen.port} GATEWAY`"
            )
        return listen
