from inline.cli._render import status_lines
from tests.attacks.samples import attack
from tests.daemon.samples import status


def test_status_leads_with_what_needs_attention():
    assert list(status_lines(status(), 0))[1] == "Attacks    none"
    troubled = status(
        faults=[{"kind": "overloaded", "since": 0, "detail": "too fast"}],
        attacks=[attack().to_json()],
        xdp={"interfaces": [{"name": "eth0", "mode": None, "problem": "it is gone"}], "dropped": {}},
    )
    troubled["rules"] |= {"confirm_within_seconds": 90, "last_reload_error": "line 3\nline 4"}
    troubled["decisions"]["feeds"] = [{"name": "drop", "refreshed": None, "skipped": [], "fault": "404"}]
    *first, attacks = list(status_lines(troubled, 5))[1:8]
    assert first == [
        "FAULTS     overloaded, 5s ago: too fast",
        "ATTENTION  the rules are undone in 1m30s, unless you run `inline confirm`",
        "           the last reload failed: line 3",
        "           the last reload failed: line 4",
        "           feed drop: 404",
        "           XDP is not on eth0: it is gone",
    ]
    assert attacks.startswith("Attacks    NTP reflection, SNMP reflection on 10.0.0.50")


def test_status_names_the_hosts_that_are_in_another_mode():
    hosts = {"report_only": [f"c{n}" for n in range(12)], "enforcing": ["acme"]}
    text = "\n".join(status_lines(status(host_modes=hosts), 0))
    assert "report only at c0, c1," in text and "c9 and 2 more" in text and "acme" not in text
    assert "enforcing at acme" in "\n".join(status_lines(status(host_modes=hosts, mode="report_only"), 0))
