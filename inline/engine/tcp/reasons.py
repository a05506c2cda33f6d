"""Why a TCP packet is dropped."""

from typing import Final

from inline.engine.outcome import Reason

SYN_RETRY: Final = Reason("tcp_syn_retry", "tcp.syn_retry", "An unknown client has not yet repeated its SYN.")
SYN_CHALLENGE: Final = Reason(
    "tcp_syn_challenge", "tcp.syn_challenge", "The SYN is answered with a challenge, in the server's place."
)
CHALLENGE_ANSWER: Final = Reason(
    "tcp_challenge_answer", "tcp.syn_challenge", "The reset answers a challenge, and is not for the server."
)
HALF_OPEN: Final = Reason(
    "tcp_half_open", "tcp.max_half_open", "The SYN was repeated, but so were too many that never finished."
)
ABANDONED: Final = Reason(
    "tcp_abandoned",
    "tcp.max_half_open",
    "The server repeats its answer to a SYN that began an attack or was a spare, and is sent a reset.",
)
SYN_PROXY: Final = Reason(
    "tcp_syn_proxy", "tcp.syn_proxy", "The kernel answers the SYN in the server's place."
)
DROP_PACKET: Final = Reason("tcp_drop_packet", "tcp.drop_packet", "One new connection in so many is dropped.")
CONNECTION_RATE: Final = Reason(
    "tcp_connection_rate", "tcp.connections_per_second", "The prefix opens connections too fast."
)
MAX_OPEN: Final = Reason("tcp_max_open", "tcp.max_open_per_client", "The client holds too many connections.")
STRAY: Final = Reason(
    "tcp_stray", "tcp.drop_strays", "During an attack, the packet belongs to no connection."
)
