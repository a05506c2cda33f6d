"""Charges a packet to its client's accounts, and turns an excess into a verdict that is on record.

The arithmetic is BIND's (lib/dns/rrl.c). An account is credited at each whole second, up to one second's
worth, and is debited for every packet, limited or not. Debt stops at `window` seconds' worth, and an account
idle for longer than that starts afresh. Credit is worked out at the next charge, so idling costs no time.

A limited response is either dropped or *slipped*: cut down to a truncated reply, which sends a real client to
TCP and is too small to amplify. BIND credits exactly the limit, so a client that is a little over it sinks
into debt and gets nothing whole. It slips one in `slip` of an account's excess, so two clients of one prefix
can take turns and one get all the drops. `slip_by = "client"` mends both. It credits several times the limit,
so that only a flood runs up a debt, and gives every real client its slip:

| The account is       | For a stranger, the excess                  | For a proven address, it |
|----------------------|---------------------------------------------|--------------------------|
| just over its limit  | all slips                                   | all slips                |
| in debt              | slips in turns, by its address and question | all slips                |

What is sure to slip is *tolerated*: it is no sign of an attack, unless there is a great deal of it.
"""

from typing import Final, final

from mypy_extensions import i32, i64, mypyc_attr, u64

from inline.engine.alarm import SlidingCounter
from inline.engine.dns.known import Resolvers
from inline.engine.dns.policy import Allowance, DnsPolicy
from inline.engine.dns.reasons import BYTE_RATE
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import ABSENT, Table, column, narrow_column
from inline.metrics import MetricSample, table_metrics
from inline.units import SECOND
from inline.wire.address import Address, is_ipv4, prefix_of, prefix_text
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.names import name_text
from inline.wire.packet import Packet
from inline.wire.slip import amplifies, can_slip

SLIP_COUNTERS: Final = 1 << 16  # a fixed array, which a flood can disturb but cannot grow
SLIP_CYCLE: Final = 2520  # every value of `slip` divides it
# Slips a second. More is a flood that is spread thin, or that forges a proven address. Real resolvers follow
# their slips to TCP, so those of proven addresses that are just over a limit are not counted.
MOST_TOLERATED: Final = 500


@final
@mypyc_attr(acyclic=True)
class DnsClient:
    """The client of one packet, with what all of its charges share."""

    def __init__(
        self, context: Context, on_the_wire: Address, policy: DnsPolicy, host: bytes, now: i64
    ) -> None:
        """`host` is the label of the server's host, if that has accounts of its own."""
        self.on_the_wire = on_the_wire
        self.address = address = context.nat64.client(on_the_wire)
        self.policy = policy
        self.prefix_length = policy.ipv4_length if is_ipv4(address) else policy.ipv6_length
        self.host = host
        seed = mix_bytes(context.seed, host) if len(host) else context.seed
        self.prefix_key = mix_address(seed, prefix_of(address, self.prefix_length))
        self.now = now

    def account(self, allowance: Allowance, subject: bytes = b"", detail: u64 = 0) -> u64:
        """The key of the account that the prefix has for `subject`, a domain name, and `detail`."""
        key = mix(self.prefix_key ^ allowance.salt, detail)
        return mix_bytes(key, subject) if len(subject) else key


@final
class Accounts:
    def __init__(self, capacity: i64) -> None:
        self._table = Table(capacity)
        self.balance = column(capacity)
        self.spent = column(capacity)  # in the second of the last charge
        self._second = column(capacity)
        self._slip_count = column(capacity)
        self._evictions: i64 = 0

    def charge(self, key: u64, allowance: Allowance, cost: i64, second: i64) -> i64:
        """Debit an account and return its slot."""
        credit, window = allowance.credit, allowance.window
        slot = self._table.find(key)
        if slot == ABSENT:
            slot = self._open(key, second - window)
            age = window + 1
        else:
            self._table.touch(slot)
            age = second - self._second[slot]
        balance = self.balance[slot]
        if age > 0:
            balance += credit * min(age, window)
            self._second[slot] = second
            self.spent[slot] = 0
        if age > window or balance > credit:
            balance = credit
            self._slip_count[slot] = 0
        balance -= cost
        self.balance[slot] = balance if balance > -window * credit else -window * credit
        self.spent[slot] += cost
        return slot

    def standing(self, key: u64) -> tuple[i64, i64]:
        """The balance of an account that has just been charged, and what it has spent in this second."""
        slot = self._table.find(key)
        return self.balance[slot], self.spent[slot]

    def takes_slip(self, slot: i64, one_in: i64) -> bool:
        """BIND's phase: the first limited response slips, and then one in every `one_in`."""
        count = self._slip_count[slot]
        self._slip_count[slot] = count + 1 if count + 1 < one_in else i64(0)
        return count == 0

    def metrics(self) -> list[MetricSample]:
        return table_metrics("dns_accounts", self._table.size, self._table.capacity, self._evictions)

    def _open(self, key: u64, idle_before: i64) -> i64:
        # An account that has been idle for a whole window is as good as new, so nothing is lost with it.
        oldest = self._table.oldest()
        if oldest != ABSENT and self._second[oldest] < idle_before:
            self._table.remove(oldest)
        elif self._table.is_full():
            self._evictions += 1
        return self._table.insert(key)


@final
class RateLimiter:
    def __init__(self, context: Context, capacity: i64, resolvers: Resolvers) -> None:
        self.accounts = Accounts(capacity)
        self._resolvers = resolvers
        self._journal = context.journal
        self._seed = context.seed
        self._slip_counters = narrow_column(SLIP_COUNTERS)
        self._tolerated = SlidingCounter(SECOND, 1)

    def charge(
        self,
        client: DnsClient,
        packet: Packet,
        allowance: Allowance,
        subject: bytes = b"",
        detail: u64 = 0,
        cost: i64 = 1,
    ) -> Outcome:
        if allowance.rate == 0:
            return ACCEPTED
        accounts, journal, now = self.accounts, self._journal, client.now
        key = client.account(allowance, subject, detail)
        slot = accounts.charge(key, allowance, cost, now // SECOND)
        spent, reason = accounts.spent[slot], allowance.reason
        if journal.meter is not None and not client.policy.is_twin:  # which has no key of its own
            journal.meter.measure(reason, key, client.address, subject, spent, allowance.rate, now)
        if journal.explaining:
            self._explain(client, slot, allowance, subject, cost)
        is_in_debt = accounts.balance[slot] < 0
        if not is_in_debt and spent <= allowance.rate:
            return ACCEPTED
        if not is_in_debt or self._is_sure_of_a_slip(client, packet, allowance):
            outcome = self._tolerate(client, packet, allowance, is_in_debt)
        else:
            outcome = self._limit(client, packet, allowance, slot)
        if outcome is ACCEPTED:
            return outcome
        # An account is also charged with what the kernel dropped for it.
        packets = i64(1) if reason is BYTE_RATE or client.policy.is_twin else cost
        journal.history.note(
            key, client.address, client.prefix_length, outcome, subject, spent, allowance.rate, now, packets
        )
        return outcome

    def _is_sure_of_a_slip(self, client: DnsClient, packet: Packet, allowance: Allowance) -> bool:
        """A flood that forged a resolver's address would upset its turns, and fail its lookups."""
        # The server's cookie makes a slip longer than its query, and exempts a real client from then on.
        if allowance.credit == allowance.rate or len(packet.dns.cookie) or not can_slip(packet):
            return False
        return self._resolvers.is_proven(client.address, client.now)

    def _tolerate(self, client: DnsClient, packet: Packet, allowance: Allowance, is_in_debt: bool) -> Outcome:
        reason, is_enforced = allowance.reason, client.policy.enforced
        if not can_slip(packet):
            # A forger cannot make a server sign an answer, and gains nothing by a small one.
            is_harmless = packet.dns.has_tsig or not amplifies(packet)
            return ACCEPTED if is_harmless else reason.dropped if is_enforced else reason.reported
        is_ordinary = not is_in_debt and self._resolvers.is_proven(client.address, client.now)
        if is_ordinary or self._tolerated.count(1, client.now) <= MOST_TOLERATED:
            return allowance.tolerated_slip if is_enforced else allowance.tolerated_report
        return reason.slipped if is_enforced else reason.reported

    def _limit(self, client: DnsClient, packet: Packet, allowance: Allowance, slot: i64) -> Outcome:
        if not client.policy.enforced:
            return allowance.reason.reported
        slips = allowance.slips and self._slips(client, packet, slot)
        return allowance.reason.slipped if slips else allowance.reason.dropped

    def _slips(self, client: DnsClient, packet: Packet, slot: i64) -> bool:
        one_in = client.policy.slip
        if one_in == 0:
            return False
        if client.policy.slips_by_client:
            turn = self._takes_own_slip(client, packet, one_in)
        else:
            turn = self.accounts.takes_slip(slot, one_in)
        if self._journal.explaining:
            self._journal.trace(f"slip = {one_in}, and it is {'' if turn else 'not '}this response's turn")
            if turn and not can_slip(packet):
                self._journal.trace("it is signed, fragmented or has no single question, so it cannot slip")
        return turn and can_slip(packet)

    def _takes_own_slip(self, client: DnsClient, packet: Packet, one_in: i64) -> bool:
        """A client that repeats its question gets a slip within `one_in` tries, whatever its neighbours do.

        Each question starts at its own phase. If all began with a slip, random names would all slip.
        """
        key = mix_bytes(mix_address(self._seed ^ u64(packet.dns.qtype), client.address), packet.dns.name)
        index = i64(key & (SLIP_COUNTERS - 1))
        count = i64(self._slip_counters[index])
        self._slip_counters[index] = i32((count + 1) % SLIP_CYCLE)
        return (count + i64(key >> 32)) % one_in == 0

    def _explain(self, client: DnsClient, slot: i64, allowance: Allowance, subject: bytes, cost: i64) -> None:
        balance, spent = self.accounts.balance[slot], self.accounts.spent[slot]
        account = prefix_text(client.address, client.prefix_length)
        if subject:
            account += f" and {name_text(subject)}"
        credit = f"credits {allowance.rate} a second"
        if allowance.credit != allowance.rate:
            credit = f"allows {allowance.rate} a second and credits {allowance.credit}"
        floor = -allowance.window * allowance.credit
        sums = f"at its floor of {floor}" if balance == floor else f"{balance + cost} - {cost} = {balance}"
        standing = "over the limit, but not in debt" if spent > allowance.rate else "within the limit"
        self._journal.trace(
            f"{allowance.reason.name} account for {account}: {allowance.reason.rule} {credit},"
            f" {spent} spent in this one; balance {sums}, {'over the limit' if balance < 0 else standing}"
        )
