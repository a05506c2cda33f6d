"""Every reason for which a DNS packet is limited."""

from typing import Final

from inline.engine.outcome import Reason

RESPONSE_RATE: Final = Reason(
    "dns_response_rate", "dns.responses_per_second", "Too many answers for one name and type.", slips=True
)
NODATA_RATE: Final = Reason(
    "dns_nodata_rate", "dns.nodata_per_second", "Too many empty answers for one name.", slips=True
)
NXDOMAIN_RATE: Final = Reason(
    "dns_nxdomain_rate", "dns.nxdomains_per_second", "Too many NXDOMAINs from one zone.", slips=True
)
REFERRAL_RATE: Final = Reason(
    "dns_referral_rate", "dns.referrals_per_second", "Too many referrals to one delegation.", slips=True
)
ERROR_RATE: Final = Reason("dns_error_rate", "dns.errors_per_second", "Too many errors.", slips=True)
ALL_RATE: Final = Reason("dns_all_rate", "dns.all_per_second", "Too many responses of any kind.")
REQUEST_RATE: Final = Reason("dns_request_rate", "dns.requests_per_second", "Too many queries.")
WILDCARD_RATE: Final = Reason(
    "dns_wildcard_rate", "dns.responses_per_second", "Too many names from one wildcard or DNAME.", slips=True
)
SAME_ANSWER_RATE: Final = Reason(
    "dns_same_answer_rate", "dns.same_answer_per_second", "Too many names with the same answer.", slips=True
)
ZONE_NODATA_RATE: Final = Reason(
    "dns_zone_nodata_rate", "dns.zone_nodata_per_second", "Too many empty answers from one zone.", slips=True
)
BYTE_RATE: Final = Reason("dns_byte_rate", "dns.bytes_per_second", "Too many bytes of responses.", slips=True)
WIDE_RATE: Final = Reason(
    "dns_wide_rate", "dns.wide_factor", "Too many large responses to one /16 or /32.", slips=True
)
OWN_HOST_RATE: Final = Reason(
    "dns_own_host_rate",
    "gateway.servers",
    "Large responses to a protected host, at over ten times a limit.",
    slips=True,
)
EXEMPT_RATE: Final = Reason(
    "dns_exempt_rate", "dns.exempt", "A flood of large responses to an exempt client; they all pass."
)
NXDOMAIN_SURGE: Final = Reason(
    "dns_nxdomain_surge",
    "dns.nxdomain_surge_per_second",
    "A query for an unknown name, while random names flooded its zone.",
    slips=True,
)
UNSOLICITED: Final = Reason("dns_unsolicited", "dns.drop_unsolicited", "A response that nobody asked for.")
OFFLOADED: Final = Reason(
    "dns_offloaded", "dns.offload", "The kernel dropped it, for a prefix that is far over a total."
)
