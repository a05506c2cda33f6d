"""The first boot: the package's life under systemd. Each check goes on from the one before."""

import json
import threading
from pathlib import Path

from inline.lab import plan
from vm.machine import (
    RULES,
    answered,
    ask,
    assert_limited,
    install,
    log,
    main_pid,
    run,
    unit,
    wait_for,
    write_rules,
)

BLOCKED = "203.0.113.66"


def test_an_install_enforces_nothing():
    install("released")
    assert (unit("ActiveState"), unit("UnitFileState")) == ("inactive", "disabled")
    assert "INLINE" not in run("iptables-save")


def test_an_upgrade_from_the_first_release_keeps_the_rules_and_the_decisions(gateway):
    write_rules()
    run(f"inline decisions add {BLOCKED} --duration 30d --reason scraper")
    before = json.loads(run("inline decisions export"))
    assert BLOCKED in json.dumps(before)
    run("systemctl enable --now inline")
    assert "Inline 0.1.0 is ready" in log()
    install("current")
    assert ask("status")["version"] != "0.1.0"
    assert json.loads(run("inline decisions export")) == before
    assert answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1) == 0
    assert_limited(gateway, 10)


def test_the_manual_and_the_completion_are_there():
    assert "inline filters add" in run("man inline")
    assert "_inline_completion" in run("bash -c '. /usr/share/bash-completion/completions/inline; complete'")


def test_a_reload_applies_good_rules_and_refuses_bad_ones():
    before = ask("status")["rules"]["version"]
    RULES.write_text("[dns]\nslip = 'often'\n")
    assert "failed" in run("systemctl reload inline", check=False)
    write_rules('[tcp]\nports = "all"\n[floods]\n[http]\n')
    run("systemctl reload inline")
    now = ask("status")
    assert now["rules"]["version"] != before
    assert Path(f"/proc/{now['web']['pid']}").owner() == "inline"


def test_an_upgrade_leaves_no_gap(gateway):
    pid, workers = main_pid(), {each["pid"] for each in ask("status")["workers"]}
    upgrade = threading.Thread(target=install, args=["current"])
    upgrade.start()
    rounds = []
    while upgrade.is_alive() and len(rounds) < 200:
        flooded = answered(gateway, plan.SERVER.v4, source="198.18.20.1")
        rounds.append((flooded, answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1)))
    upgrade.join()
    assert max(flooded for flooded, _ in rounds) <= 10
    assert max(blocked for _, blocked in rounds) == 0
    assert (main_pid(), unit("ActiveState"), unit("NRestarts")) == (ask("status")["pid"], "active", "0")
    assert not Path(f"/proc/{pid}").exists()
    assert not workers & {each["pid"] for each in ask("status")["workers"]}


def test_a_version_that_cannot_start_leaves_the_old_one_at_work(gateway):
    before = ask("status")
    site = next(Path("/usr/lib/inline/lib").glob("*/site-packages"))
    try:
        # The web process starts last, when the new daemon has the queues and the chains already.
        (site / "broken.pth").write_text(
            "import os, sys; 'inline.web.main' in sys.orig_argv and os._exit(1)\n"
        )
        assert "the running one goes on" in run("inline restart", check=False)
    finally:
        (site / "broken.pth").unlink()
    assert_limited(gateway, 40)
    assert answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1) == 0
    assert [each["pid"] for each in ask("status")["workers"]] == [each["pid"] for each in before["workers"]]
    assert (main_pid(), unit("ActiveState"), unit("NRestarts")) == (before["pid"], "active", "0")


def test_the_watchdog_replaces_a_hung_daemon(gateway):
    hung = main_pid()
    run(f"kill -STOP {hung}")
    wait_for(lambda: unit("MainPID") not in (str(hung), "0") and unit("ActiveState") == "active", "another")
    assert "Watchdog timeout" in log()
    assert_limited(gateway, 30)
