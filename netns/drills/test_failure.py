"""Inline's own failures, each amid a transfer and streams of lookups."""

import math
import os
import time

import pytest

from inline.daemon.control_client import ask
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from netns import faults
from netns.faults import BLOCKED, Scene, status


def survive(scene, mishap, within=math.inf):
    """What must hold whatever went wrong. Returns which lookups were answered: honest, and flood."""
    start, end = scene.suffer(mishap)
    assert scene.mishap_seconds < within
    assert scene.transfer.completes()
    assert scene.firewalled.asked and not scene.firewalled.answered
    assert mishap is faults.flush_ruleset or not scene.blocked.answered
    why = ask(scene.inline.state_dir, "why", address=BLOCKED)
    assert [decision["type"] for decision in why["decisions"]] == ["block"]
    return scene.honest.outcomes(start, end), scene.flood.outcomes(start, end)


def test_killed_workers_are_replaced_and_no_counter_goes_back(lab):
    scene = Scene(lab)
    counters = {}

    def kill_after_a_scrape(scene):
        samples = scene.inline.samples()
        counters.update({(s.name, *s.labels.items()): s.value for s in samples if s.name.endswith("_total")})
        faults.kill_dns_worker(scene)
        faults.kill_tcp_worker(scene)

    survive(scene, kill_after_a_scrape)
    after = {(s.name, *s.labels.items()): s.value for s in scene.inline.samples()}
    assert counters["inline_verdicts_total", ("reason", "dns_response_rate"), ("verdict", "drop")] > 40
    assert [name for name, value in counters.items() if after[name] < value] == []
    assert scene.inline.metric("inline_worker_restarts_total", cause="crashed") == 2
    assert "was ended by signal 9" in scene.inline.process.log


def test_hung_worker_is_replaced_within_three_seconds_and_what_it_held_is_judged(lab):
    scene = Scene(lab)
    faults.wait_for_spare(scene.inline)
    hung = faults.worker_pids(scene.inline)["dns-0"]
    honest, _ = survive(scene, faults.stop_dns_worker, within=3)
    assert faults.state_of(hung) == "Z"
    assert scene.inline.metric("inline_worker_restarts_total", cause="hung") == 1
    assert honest.count(False) <= 1  # the one that it may have been judging
    assert status(scene.inline)["unjudged"]["dropped"] == 0


@pytest.mark.parametrize("fail_open", [True, False], ids=["open", "closed"])
def test_traffic_follows_the_policy_while_the_daemon_is_dead(lab, fail_open):
    scene = Scene(lab, fail_open=fail_open)
    honest, flood = survive(scene, faults.kill_and_restart_daemon)
    if fail_open:
        assert flood.count(True) > 20 and honest.count(False) < flood.count(True) / 4
    else:
        assert honest.count(False) > 20 and flood.count(True) <= 2  # a new worker's first allowance


@pytest.mark.parametrize("fail_open", [True, False], ids=["open", "closed"])
def test_overflow_follows_the_policy_and_is_counted(lab, fail_open):
    scene = Scene(lab, fail_open=fail_open, queue_length=128)
    honest, flood = survive(scene, faults.overflow_queue)
    unjudged = status(scene.inline)["unjudged"]
    if fail_open:
        assert all(honest) and any(flood)
        assert unjudged["passed"] >= flood.count(True) and unjudged["dropped"] == 0
    else:
        assert not all(honest) and not any(flood)
        assert unjudged["dropped"] >= honest.count(False) and unjudged["passed"] == 0


def test_flushed_chains_are_back_within_five_seconds(lab):
    scene = Scene(lab)
    honest, _ = survive(scene, faults.flush_ruleset, within=5)
    assert honest.count(False) <= 10  # the kernel empties every queue when a hook goes
    assert scene.inline.metric("inline_firewall_repairs_total") == 1


def test_the_operators_own_new_rule_is_followed_and_is_no_fault(lab):
    inline = Inline(lab.gateway, faults.rules()).start()
    lab.gateway.run("iptables -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT")
    wait_for(lambda: "own rules have changed" in inline.process.log, "the chains to follow")
    assert "iptables: DNS stays in conntrack" in inline.process.log
    assert inline.metric("inline_firewall_repairs_total") == 0
    assert status(inline)["faults"] == []


@pytest.mark.parametrize("times", [10, pytest.param(100, marks=[pytest.mark.long, pytest.mark.timeout(600)])])
def test_many_reloads_lose_nothing_and_let_nothing_through(lab, times):
    scene = Scene(lab)
    pids = faults.worker_pids(scene.inline)
    honest, flood = survive(scene, lambda scene: faults.reload_often(scene, times))
    assert all(honest) and not any(flood)
    assert scene.inline.metric("inline_reloads_total", result="applied") == times
    assert scene.inline.metric("inline_unjudged_packets_total") == 0
    assert faults.worker_pids(scene.inline) == pids


@pytest.mark.long
def test_a_reload_that_takes_the_workers_long_kills_none(lab, run_inline, tmp_path, monkeypatch):
    """As with 10,000 servers on a loaded host."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if 'inline.daemon.worker' in sys.orig_argv:\n"
        "    from inline.daemon.overload import Overload\n"
        "    apply = Overload.apply\n"
        "    Overload.apply = lambda self, rules: (time.sleep(4 * rules.report_only), apply(self, rules))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    inline = run_inline("[dns]\n[tcp]")
    workers = faults.worker_pids(inline)
    inline.write_rules("report_only = true\n[dns]\n[tcp]")
    began = time.monotonic()
    inline.cli("reload")
    assert time.monotonic() - began > 4
    assert faults.worker_pids(inline) == workers


def test_bad_reload_keeps_the_old_rules(lab):
    scene = Scene(lab)
    version = status(scene.inline)["rules"]["version"]
    honest, flood = survive(scene, faults.reload_bad_rules)
    assert all(honest) and not any(flood)
    assert scene.refusal.returncode == 2 and "dns.zone[1].slip = 99" in scene.refusal.stderr
    assert status(scene.inline)["rules"]["version"] == version
    assert scene.inline.metric("inline_reloads_total", result="failed") == 1
    assert scene.inline.metric("inline_last_reload_successful") == 0
