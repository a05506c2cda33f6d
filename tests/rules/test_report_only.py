"""Whatever still drops under `report_only = true` is named."""

import pytest

from inline.rules import parse_rules


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("dns = { responses_per_second = 5, report_only = false }", "[dns] sets it to false"),
        ("tcp.report_only = false", "[tcp] sets it to false"),
        ("decisions.report_only = false", "[decisions] sets it to false"),
        ("[[dns.zone]]\nnames = ['a.test']\nresponses_per_second = 5\nreport_only = false", "zone a.test"),
        ("gateway.fail_open = false", "fail_open = false drops"),
    ],
)
def test_an_override_that_drops_draws_a_warning(setting, named):
    [warning] = parse_rules(f"report_only = true\n{setting}").all_warnings()
    assert named in warning
    assert parse_rules(setting).all_warnings() == []
