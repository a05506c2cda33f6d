"""The state machine of one handshake. Every count that the detector and the caps rely on follows from it.

IPVS's tables read only flags, which anyone can forge. The events here are decided by sequence numbers, so a
packet moves a handshake forward only if its sender has seen the packet before it.

| Stage    | What has happened                                        | It counts as                      |
|----------|----------------------------------------------------------|-----------------------------------|
| CALLING  | the SYN was let through                                  | half-open                         |
| REPLIED  | the server sent its SYN-ACK                              | half-open                         |
| RESET    | the client then sent a reset, as a health check does     | nothing                           |
| UNSEEN   | the client acknowledged a reply that did not come by     | a sign that replies go around     |
| OPEN     | the client acknowledged the server's number: the *proof* | one of the client's connections   |
| CLOSED   | it is over, or was never a client's handshake            | nothing                           |

A reset can be forged, and can be sent so that it never reaches the server. But then the server repeats its
SYN-ACK, and the handshake counts again. A blind ACK is given away in the same manner, by any reply at all.
"""

from typing import Final

from mypy_extensions import i64

STAGES: Final = ("CALLING", "REPLIED", "RESET", "UNSEEN", "OPEN", "CLOSED")
CALLING: Final = 0
REPLIED: Final = 1
RESET: Final = 2
UNSEEN: Final = 3
OPEN: Final = 4
CLOSED: Final = 5

# The events, in the order of the table's columns.
SYN_ACK: Final = 0  # the server acknowledges the SYN
PROOF: Final = 1  # the client acknowledges the SYN-ACK
BLIND_ACK: Final = 2  # the client acknowledges something, and no SYN-ACK has come by
CLIENT_RESET: Final = 3
SERVER_CLOSE: Final = 4  # a FIN or a reset
SERVER_OTHER: Final = 5
EVENTS: Final = 6


def parse_table(grid: str, names: tuple[str, ...]) -> bytes:
    """A heading, and then a row for each state in the order of `names`. A dot leaves the state as it is."""
    rows = [line.split() for line in grid.strip().splitlines()[1:]]
    return bytes(names.index(row[0] if cell == "." else cell) for row in rows for cell in row[1:])


TABLE: Final = parse_table(
    """
                SYN_ACK   PROOF  BLIND_ACK  CLIENT_RESET  SERVER_CLOSE  SERVER_OTHER
    CALLING     REPLIED   .      UNSEEN     .             CLOSED        .
    REPLIED     .         OPEN   .          RESET         CLOSED        .
    RESET       REPLIED   OPEN   .          .             CLOSED        .
    UNSEEN      REPLIED   .      .          .             CLOSED        CALLING
    OPEN        .         .      .          CLOSED        CLOSED        .
    CLOSED      .         .      .          .             .             .
    """,
    STAGES,
)


def next_stage(stage: i64, event: i64) -> i64:
    return TABLE[stage * EVENTS + event]


def is_half_open(stage: i64) -> bool:
    return stage <= REPLIED


def awaits_proof(stage: i64) -> bool:
    return stage < OPEN
