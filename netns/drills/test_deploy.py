"""The files in deploy/, checked by the tools that read them and against a running Inline."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import yaml

from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from netns.chains import ruleset

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT = (DEPLOY / "inline.service").read_text()
ALERTS = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

SELECTOR = re.compile(r"(inline_\w+)(?:\{(.*?)\})?")
EQUALITY = re.compile(r'(\w+)="(\w+)"')
GROUPING = re.compile(r"(?:by|without) \((.*?)\)")
EVERYTHING_ON = """
dns.responses_per_second = 5
kafka.brokers = ["127.0.0.1:9092"]
decisions.feed = [{{ name = "drop", url = "{log}" }}]
http.access_log = "{log}"
notify = [{{ command = ["true"] }}]
[tcp]
[floods]
"""


def passes(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_systemd_accepts_the_unit_and_rates_it_as_confined(tmp_path):
    unit = tmp_path / "inline.service"
    unit.write_text(UNIT.replace("=inline r", f"={' '.join(INLINE)} r"))
    # It only warns of a key that it does not know.
    assert "inline.service" not in passes("systemd-analyze", "verify", unit)
    passes("systemd-analyze", "security", "--offline=true", "--threshold=35", unit)


def test_the_saved_firewall_is_stripped_as_it_is_written_and_before_it_is_loaded(tmp_path):
    texts = {path.name: path.read_text() for path in DEPLOY.glob("inline-strip.*")}
    for name, text in texts.items():
        (tmp_path / name).write_text(text.replace("=inline f", f"={' '.join(INLINE)} f"))
    assert "inline-strip" not in passes("systemd-analyze", "verify", *(tmp_path / name for name in texts))
    assert "Wants=inline-strip.path inline-strip.service" in UNIT


def test_every_alert_fires_for_its_fault_and_not_before():
    passes("promtool", "check", "rules", DEPLOY / "alerts.yml")
    passes("promtool", "test", "rules", DEPLOY / "alerts.test.yml")
    cases = yaml.safe_load((DEPLOY / "alerts.test.yml").read_text())["tests"]
    fired = {each["alertname"] for case in cases for each in case["alert_rule_test"] if "exp_alerts" in each}
    assert fired == {alert["alert"] for alert in ALERTS}


def test_the_dashboards_queries_are_valid(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    rules = [{"record": f"panel_{n}", "expr": query} for n, query in enumerate(queries)]
    path = tmp_path / "queries.yml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(TARGETS)} rules found" in passes("promtool", "check", "rules", path)


def unmatched(query, samples):
    """The selectors of a query that find no series, given the labels that it also groups by."""
    grouped = {label for labels in GROUPING.findall(query) for label in labels.split(", ")} - {"instance"}
    return [
        name
        for name, matchers in SELECTOR.findall(query)
        if not any(
            sample.name == name
            and set(EQUALITY.findall(matchers)) <= sample.labels.items()
            and grouped <= sample.labels.keys()
            for sample in samples
        )
    ]


def test_with_the_units_capabilities_inline_notifies_reloads_and_exports_every_metric_in_use(lab):
    log = lab.folder / "access.log"
    log.touch()
    inline = Inline(lab.gateway, EVERYTHING_ON.format(log=log))
    kept = ",".join(f"+{name.lower()}" for name in re.findall(r"\bCAP_(\w+)", UNIT))
    confined = ("setpriv", "--no-new-privs", f"--bounding-set=-all,{kept}", *INLINE)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(lab.folder / "notify"))
        systemd.settimeout(60)
        environment = {**os.environ, "NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "30000000"}

        def hear(word):
            assert any(word in systemd.recv(4096).decode() for _ in range(200))

        process = lab.gateway.start(*confined, "run", "--rules", inline.rules_path, env=environment)
        hear("READY=1")
        hear("WATCHDOG=1")
        lab.gateway.run(*confined, "reload", "--rules", inline.rules_path)
        hear("READY=1")

        wait_for(lambda: inline.metric("inline_web_up"), "the web process")
        samples = inline.samples()
        queries = [each["expr"] for each in TARGETS + ALERTS] + [DASHBOARD["templating"]["list"][1]["query"]]
        assert [name for query in queries for name in unmatched(query, samples)] == []
        assert unmatched('inline_verdicts_total{reason="absent"} + inline_absent', samples) == [
            "inline_verdicts_total",
            "inline_absent",
        ]
        assert process.stop() == 0
    assert ruleset(lab.gateway) == [""]
