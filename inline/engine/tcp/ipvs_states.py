"""IPVS's two TCP state tables. They choose an entry's next state, and so its timeout; never a verdict.

A packet is one event, by precedence RST, SYN, FIN, ACK. `in` is from the client and `out` from the server.
`only` replaces `in` where replies take another route. A dot leaves the state as it is.
"""

from typing import Final

from mypy_extensions import i64

from inline.engine.tcp.handshake import parse_table
from inline.wire.packet import FIN, RST, SYN

# Each state's name in the tables, in metrics, and in `[tcp.timeouts]`.
STATES: Final = (
    ("NO", "none", ""),
    ("SR", "syn_recv", "synrecv"),
    ("SA", "synack", "synack"),
    ("SS", "syn_sent", "synsent"),
    ("ES", "established", "established"),
    ("FW", "fin_wait", "finwait"),
    ("CW", "close_wait", "closewait"),
    ("LA", "last_ack", "lastack"),
    ("TW", "time_wait", "timewait"),
    ("CL", "close", "close"),
    ("LI", "listen", "listen"),
)
NONE: Final = 0
SYN_RECV: Final = 1
SYNACK: Final = 2
SYN_SENT: Final = 3
ESTABLISHED: Final = 4
FIN_WAIT: Final = 5
CLOSE_WAIT: Final = 6
LAST_ACK: Final = 7
TIME_WAIT: Final = 8
CLOSE: Final = 9
LISTEN: Final = 10
STATE_COUNT: Final = 11

# A table's column is a side plus an event.
IN: Final = 0
OUT: Final = 4
ONLY: Final = 8
ON_SYN: Final = 0
ON_ACK: Final = 1
ON_FIN: Final = 2
ON_RST: Final = 3
COLUMNS: Final = 12


def _table(grid: str) -> bytes:
    return parse_table(grid.strip().partition("\n")[2], tuple(names[0] for names in STATES))


NORMAL: Final = _table("""
          in                 out                only
          SYN ACK FIN RST    SYN ACK FIN RST    SYN ACK FIN RST
    NO    SR  ES  CL  CL     SS  ES  TW  CL     SR  ES  CL  CL
    SR    .   ES  TW  .      .   ES  TW  CL     .   ES  TW  .
    SA    SR  ES  TW  SR     SR  ES  TW  CL     SR  ES  TW  CL
    SS    ES  .   .   CL     .   .   .   .      ES  .   .   CL
    ES    .   .   CW  CL     .   .   FW  CL     .   .   FW  CL
    FW    SR  .   TW  CL     SS  .   .   CL     SR  .   .   CL
    CW    SR  .   .   CL     SS  .   TW  CL     SR  .   .   CL
    LA    SR  CL  .   .      SS  .   .   CL     SR  CL  .   .
    TW    SR  .   .   CL     SS  .   .   .      SR  .   .   CL
    CL    SR  .   .   .      SS  .   .   .      SR  .   .   .
    LI    SR  .   .   .      .   ES  .   CL     SR  .   .   .
""")

SECURE: Final = _table("""
          in                 out                only
          SYN ACK FIN RST    SYN ACK FIN RST    SYN ACK FIN RST
    NO    SR  ES  CL  CL     SS  ES  TW  CL     SA  ES  CL  CL
    SR    .   .   TW  .      SA  ES  TW  CL     .   ES  TW  .
    SA    .   .   .   CL     .   ES  TW  CL     .   ES  TW  CL
    SS    ES  .   .   CL     .   .   .   .      ES  .   .   CL
    ES    .   .   CW  CL     .   .   FW  CL     .   .   FW  CL
    FW    SR  .   TW  CL     SS  .   .   CL     SA  .   .   CL
    CW    SR  .   .   CL     SS  .   TW  CL     SA  .   .   CL
    LA    SR  CL  .   .      SS  .   .   CL     SA  CL  .   .
    TW    SR  .   .   CL     SS  .   .   .      SA  .   .   CL
    CL    SR  .   .   .      SS  .   .   .      SA  .   .   .
    LI    SR  .   .   .      .   ES  .   CL     SA  .   .   .
""")


def event_of(flags: i64) -> i64:
    if flags & RST:
        return ON_RST
    if flags & SYN:
        return ON_SYN
    return ON_FIN if flags & FIN else ON_ACK


def next_state(table: bytes, state: i64, column: i64) -> i64:
    return table[state * COLUMNS + column]


def state_name(state: i64) -> str:
    return STATES[state][1]
