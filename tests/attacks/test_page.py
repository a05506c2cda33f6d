import pytest

from inline.attacks.page import attack_page
from tests.attacks.samples import attack
from tests.browser import DESKTOP, PHONE, chromium, overflowing

HOSTILE = "<img src=x onerror=alert(1)>" + "a" * 200 + ".test"


def test_page_fits_both_screens_names_only_the_public_address_and_keeps_text_as_text(tmp_path):
    (tmp_path / "sample.pcap").write_bytes(b"abc")
    ordinary = attack()
    ordinary.evidence = [str(tmp_path / "sample.pcap"), str(tmp_path / "gone.pcap")]
    html, hostile = (
        attack_page(each.to_json(with_timeline=True)) for each in (ordinary, attack(HOSTILE, public=""))
    )
    assert "10.0.0.50" not in html and str(tmp_path) not in html
    with chromium() as browser:
        page = browser.new_page()
        for viewport in (PHONE, DESKTOP):
            page.set_viewport_size(viewport)
            for content in (hostile, html):
                page.set_content(content)
                assert overflowing(page) == []
                assert page.locator("img").count() == 0
        assert page.inner_text("h1") == "NTP reflection, SNMP reflection on 198.51.100.50"
        assert page.locator(".tile b").all_inner_texts() == ["20s", "40k", "120 Mbit/s", "94.3%"]
        assert page.locator("path.dropped").bounding_box()["width"] > 800
        assert "ba7816bf" in page.inner_text("#evidence") and "no longer kept" in page.inner_text("#evidence")


@pytest.mark.parametrize(
    ("detail", "shown"),
    [
        (
            "it is not stopped: see tcp.syn_retry, at 1.5 times",
            "It is not stopped: see tcp.syn_retry, at 1.5 times.",
        ),
        ("victims 192.0.2.0/24, 2001:db8::/56 and others", "Victims (withheld), (withheld) and others."),
        (
            "nearly all from ::ffff:192.0.2.7, or [2001:db8::7]:53.",
            "Nearly all from (withheld), or (withheld).",
        ),
        ("run `inline filters add --to 10.0.0.50`", "Run `inline filters add --to 198.51.100.50`."),
        ("from 192.0.2.7: so it passes", "From (withheld): so it passes."),
    ],
)
def test_the_detail_is_shown_without_clients_or_inner_addresses(detail, shown):
    record = attack()
    record.vectors[1].detail = detail
    assert f"<li>{shown}</li>" in attack_page(record.to_json(with_timeline=True))


def test_a_record_that_was_cut_short_says_so():
    record = attack()
    assert "cut short" not in attack_page(record.to_json(with_timeline=True))
    record.end(cut_short=True)
    page = attack_page(record.to_json(with_timeline=True))
    assert "cut short" in page and "or later" in page
