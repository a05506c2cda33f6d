"""Charges a packet to its client's accounts, and turns a debt into a verdict that is on record.

A limited response is either dropped or *slipped*: cut down to a truncated reply, which sends a real client to
TCP and is too small to amplify. BIND slips one in `slip` of an account's excess, so two clients of one prefix
can take turns and one get all the drops. `slip_by = "client"` gives every real client its slip:

| The account is                      | The excess                                                           |
|-------------------------------------|----------------------------------------------------------------------|
| over its limit, but not in debt     | all slips, and is *tolerated*: it is no sign of an attack            |
| in debt, and the address is proven  | all slips, or a flood that forged the address would fail its lookups |
| in debt                             | slips in turns, which are counted for each address and question      |
"""

from typing import Final, final

from mypy_extensions import i32, i64, mypyc_attr, u64

from inline.engine.alarm import SlidingCounter
from inline.engine.dns.accounts import Accounts
from inline.engine.dns.policy import Allowance, Policy
from inline.engine.dns.reasons import BYTE_RATE, WIDE_RATE
from inline.engine.dns.resolvers import Resolvers
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import narrow_column
from inline.units import SECOND
from inline.wire.address import Address, is_ipv4, prefix_of, prefix_text
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.names import name_text
from inline.wire.packet import Packet
from inline.wire.slip import amplifies, can_slip

SLIP_COUNTERS: Final = 1 << 16  # a fixed array, which a flood can disturb but cannot grow
SLIP_CYCLE: Final = 2520  # every value of `slip` divides it
# A second. Real resolvers follow a slip to TCP and are proven by it, so more than this to strangers is a
# flood that has been spread thin.
MOST_TOLERATED: Final = 500


@final
@mypyc_attr(acyclic=True)
class Client:
    """The client of one packet, with what all of its charges share."""

    def __init__(self, context: Context, on_the_wire: Address, policy: Policy, now: i64) -> None:
        self.on_the_wire = on_the_wire
        self.address = address = context.nat64.client(on_the_wire)
        self.policy = policy
        self.prefix_length = policy.ipv4_length if is_ipv4(address) else policy.ipv6_length
        self.prefix_key = mix_address(context.seed, prefix_of(address, self.prefix_length))
        self.now = now

    def prefix(self) -> str:
        return prefix_text(self.address, self.prefix_length)

    def account(self, allowance: Allowance, subject: bytes = b"", detail: u64 = 0) -> u64:
        """The key of the account that the prefix has for `subject`, a domain name, and `detail`."""
        key = mix(self.prefix_key ^ allowance.salt, detail)
        return mix_bytes(key, subject) if len(subject) else key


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
        client: Client,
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
        if journal.meter is not None and reason is not WIDE_RATE:  # which has no limit of its own
            journal.meter.measure(reason, key, client.address, subject, spent, allowance.rate, now)
        if journal.explaining:
            self._explain(client, slot, allowance, subject, cost)
        is_in_debt = accounts.balance[slot] < 0
        if not is_in_debt and spent <= allowance.rate:
            return ACCEPTED
        if is_in_debt:
            outcome = self._limit(client, packet, allowance, slot)
        else:
            outcome = self._tolerate(client, packet, allowance)
        if outcome is ACCEPTED:
            return outcome
        # An account is also charged with what the kernel dropped for it.
        packets = 1 if reason is BYTE_RATE or reason is WIDE_RATE else cost
        journal.history.note(
            key, client.address, client.prefix_length, outcome, subject, spent, allowance.rate, now, packets
        )
        return outcome

    def _tolerate(self, client: Client, packet: Packet, allowance: Allowance) -> Outcome:
        reason, is_enforced = allowance.reason, client.policy.enforced
        if not can_slip(packet):
            # A forger cannot make a server sign an answer, and gains nothing by a small one.
            is_harmless = packet.dns.has_tsig or not amplifies(packet)
            return ACCEPTED if is_harmless else reason.dropped if is_enforced else reason.reported
        is_proven = self._resolvers.is_proven(client.address, client.now)
        if is_proven or self._tolerated.count(1, client.now) <= MOST_TOLERATED:
            return allowance.tolerated_slip if is_enforced else allowance.tolerated_report
        return reason.slipped if is_enforced else reason.reported

    def _limit(self, client: Client, packet: Packet, allowance: Allowance, slot: i64) -> Outcome:
        if not client.policy.enforced:
            return allowance.reason.reported
        slips = allowance.slips and self._slips(client, packet, slot)
        return allowance.reason.slipped if slips else allowance.reason.dropped

    def _slips(self, client: Client, packet: Packet, slot: i64) -> bool:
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

    def _takes_own_slip(self, client: Client, packet: Packet, one_in: i64) -> bool:
        """A client that repeats its question gets a slip within `one_in` tries, whatever its neighbours do.

        Each question starts at its own phase. If all began with a slip, random names would all slip.
        """
        key = mix_bytes(mix_address(self._seed ^ u64(packet.dns.qtype), client.address), packet.dns.name)
        index = i64(key & (SLIP_COUNTERS - 1))
        count = i64(self._slip_counters[index])
        self._slip_counters[index] = i32((count + 1) % SLIP_CYCLE)
        if (count + i64(key >> 32)) % one_in == 0:
            return True
        # The server's cookie makes a slip longer than its query, and exempts a real client from then on.
        return len(packet.dns.cookie) == 0 and self._resolvers.is_proven(client.address, client.now)

    def _explain(self, client: Client, slot: i64, allowance: Allowance, subject: bytes, cost: i64) -> None:
        balance, spent = self.accounts.balance[slot], self.accounts.spent[slot]
        account = client.prefix()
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
