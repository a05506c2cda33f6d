from inline.attacks.page import attack_page
from tests.attacks.samples import attack
from tests.browser import DESKTOP, PHONE, chromium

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
                assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
                assert page.locator("img").count() == 0
        assert page.inner_text("h1") == "NTP reflection, SNMP reflection on 198.51.100.50"
        assert page.locator(".tile b").all_inner_texts() == ["20s", "40k", "120 Mbit/s", "94.3%"]
        assert page.locator("path.dropped").bounding_box()["width"] > 800
        assert "ba7816bf" in page.inner_text("#evidence") and "no longer kept" in page.inner_text("#evidence")
