"""Charges one packet to its client's accounts, and turns a debt into a verdict that is on record."""

from typing import Final, final

from mypy_extensions import i32, i64, u64

from inline.engine.dns.accounts import Accounts
from inline.engine.dns.policy import Allowance, Policy
from inline.engine.dns.resolvers import Resolvers
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import narrow_column
from inline.units import SECOND
from inline.wire.address import Address, full_length, prefix_of, prefix_text
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.names import name_text
from inline.wire.packet import Packet
from inline.wire.slip import can_slip

SLIP_COUNTERS: Final = 1 << 16
SLIP_CYCLE: Final = 2520  # every value of `slip` divides it
# A flood that forges a resolver's own address upsets its count, and a few drops in a row fail its lookup.
# So a proven address loses one in this many: not none, so that forging it reflects less than it sends.
PROVEN_DROPS: Final = 8


@final
class RateLimiter:
    """Call `open` for each packet, and then `charge` for each account that it touches."""

    def __init__(self, context: Context, capacity: i64, policy: Policy, resolvers: Resolvers) -> None:
        self._resolvers = resolvers
        self.accounts = Accounts(capacity)
        self._journal = context.journal
        self._seed = context.seed
        self._slip_counters = narrow_column(SLIP_COUNTERS)
        self.policy = policy
        self.client: Address = (0, 0)
        self.prefix_length: i64 = 0
        self._prefix_key: u64 = 0
        self._now: i64 = 0
        self._second: i64 = 0
        self.slot: i64 = 0  # of the account last charged

    def open(self, policy: Policy, client: Address, now: i64) -> None:
        self.policy = policy
        self.client = client
        self.prefix_length = policy.ipv4_length if full_length(client) == 32 else policy.ipv6_length
        self._prefix_key = mix_address(self._seed, prefix_of(client, self.prefix_length))
        self._now = now
        self._second = now // SECOND

    def charge(
        self, packet: Packet, allowance: Allowance, subject: bytes = b"", detail: u64 = 0, cost: i64 = 1
    ) -> Outcome:
        """Charge the account that the client's prefix has for `subject`, a domain name, and `detail`."""
        if allowance.rate == 0:
            return ACCEPTED
        key = mix(self._prefix_key ^ allowance.salt, detail)
        if len(subject):
            key = mix_bytes(key, subject)
        accounts, journal = self.accounts, self._journal
        slot = self.slot = accounts.charge(key, allowance, cost, self._second)
        spent, reason = accounts.spent[slot], allowance.reason
        if journal.meter is not None:
            journal.meter.measure(reason, key, self.client, subject, spent, allowance.rate, self._now)
        if journal.explaining:
            self._explain(allowance, subject, cost)
        if accounts.balance[slot] >= 0:
            return ACCEPTED
        outcome = reason.dropped
        if not self.policy.enforced:
            outcome = reason.reported
        elif reason.slipped is not outcome and self._slips(packet):
            outcome = reason.slipped
        journal.history.note(
            key, self.client, self.prefix_length, outcome, subject, spent, allowance.rate, self._now
        )
        return outcome

    def _slips(self, packet: Packet) -> bool:
        one_in = self.policy.slip
        if one_in == 0:
            return False
        if self.policy.slips_by_client:
            turn = self._is_clients_turn(packet, one_in)
        else:
            turn = self.accounts.takes_slip(self.slot, one_in)
        if self._journal.explaining:
            self._journal.trace(f"slip = {one_in}, and it is {'' if turn else 'not '}this response's turn")
            if turn and not can_slip(packet):
                self._journal.trace("it is signed, fragmented or has no single question, so it cannot slip")
        return turn and can_slip(packet)

    def _is_clients_turn(self, packet: Packet, one_in: i64) -> bool:
        """A client that repeats its question gets a slip within `one_in` tries, whatever its neighbours do.

        Each question starts at its own phase. If all began with a slip, random names would all slip.
        """
        key = mix_bytes(mix_address(self._seed ^ u64(packet.dns.qtype), self.client), packet.dns.name)
        index = i64(key & (SLIP_COUNTERS - 1))
        count = i64(self._slip_counters[index])
        self._slip_counters[index] = i32((count + 1) % SLIP_CYCLE)
        phase = count + i64(key >> 32)
        if phase % one_in == 0:
            return True
        return phase % PROVEN_DROPS != 1 and self._resolvers.is_proven(self.client, self._now)

    def _explain(self, allowance: Allowance, subject: bytes, cost: i64) -> None:
        balance, rate = self.accounts.balance[self.slot], allowance.rate
        account = prefix_text(self.client, self.prefix_length)
        if subject:
            account += f" and {name_text(subject)}"
        floor = -allowance.window * rate
        sums = f"at its floor of {floor}" if balance == floor else f"{balance + cost} - {cost} = {balance}"
        self._journal.trace(
            f"{allowance.reason.name} account for {account}: {allowance.reason.rule} credits {rate} a second,"
            f" {self.accounts.spent[self.slot]} spent in this one; balance {sums},"
            f" {'over' if balance < 0 else 'within'} the limit"
        )
