"""One decision across two gateways, each with a kernel of its own."""

import asyncio
import ssl

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.network import Lab
from netns.blocks import gets_through, timeouts
from netns.fleet import fleet_around, relay_into, scrape, seconds_until_dropped, start_broker
from tests.decisions.builders import serving, until

SCRAPER = plan.Pair("203.0.113.7", "2001:db8:7::7")


def test_a_scraper_is_dropped_by_both_gateways_within_two_seconds_until_the_block_expires(lab):
    with fleet_around(lab, block_seconds=4) as fleet:
        for source in SCRAPER:
            assert all(gets_through(each, source) for each in fleet.labs)
            assert max(seconds_until_dropped(fleet, source)) < 2
        assert not gets_through(fleet.labs[1], "2001:db8:7::8")
        assert gets_through(fleet.labs[1], "2001:db8:7:1::7")
        for each in fleet.labs:
            wait_for(lambda each=each: all(gets_through(each, source) for source in SCRAPER), "the expiry")
        assert [each.json("decisions", "list", SCRAPER.v4) for each in fleet.gateways] == [[], []]


def test_a_gateway_cut_off_from_the_broker_carries_on_and_then_catches_up(lab):
    with fleet_around(lab, block_seconds=600) as fleet:
        (first, second), cut_off = fleet.labs, fleet.gateways[1]
        seconds_until_dropped(fleet, SCRAPER.v4)
        (why,) = cut_off.json("why", SCRAPER.v4)["decisions"]
        assert (why["origin"], why["reason"], why["gateway"]) == ("log", "scraper", "first")

        fleet.relay.cut()
        scrape(first, "198.18.0.1")
        fleet.broker.command({"Name": "block_ip", "Value": "198.18.0.2"})
        cut_off.cli("decisions", "delete", SCRAPER.v4)
        assert [gets_through(each, SCRAPER.v4) for each in fleet.labs] == [False, True]

        fleet.relay.up = True
        wait_for(
            lambda: all(timeouts(each, "block").keys() == {"198.18.0.1"} for each in (first, second)), "both"
        )
        wait_for(lambda: cut_off.metric("inline_decisions", type="deny"), "the command")


def certificate(lab, name, address):
    cert, key = lab.folder / f"{name}.pem", lab.folder / f"{name}.key"
    lab.gateway.run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{address}", "-out", cert, "-keyout", key),
    )
    return cert, key


@pytest.mark.parametrize(
    ("named", "trusted", "connects"),
    [("127.0.0.1", True, True), ("127.0.0.1", False, False), ("192.0.2.99", True, False)],
    ids=["good", "unknown authority", "wrong name"],
)
def test_tls_verifies_the_broker_and_shows_it_a_certificate(lab, named, trusted, connects):
    theirs, ours = certificate(lab, "broker", named), certificate(lab, "gateway", "192.0.2.1")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ours[0])
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(*theirs)
    broker = start_broker(lab)
    broker.command({"Name": "block_ip", "Value": SCRAPER.v4})
    keys = f"tls_ca = '{(theirs if trusted else ours)[0]}'\ntls_cert = '{ours[0]}'\ntls_key = '{ours[1]}'"

    async def takes_the_command():
        async with serving(lab.folder / "state", broker.rules + keys) as service:
            await until(
                lambda: service.in_force() or "verify" in (service.status()["kafka"]["last_fault"] or "")
            )
            return bool(service.in_force())

    with Lab() as other, relay_into(other, lab, broker, tls), other.gateway.entered():
        assert asyncio.run(takes_the_command()) == connects
