"""The log tailer against fail2ban-regex, and nginx with the gate against nginx without it.

Every process, the load generator and the origin included, runs on one core.
Run as root: python -m benchmarks.web [gate|tailer]
"""

import os
import random
import re
import statistics
import sys
import time

from inline.daemon.control_client import ask
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.network import Lab
from netns.servers import start_nginx
from tests.web.offline import solution_to
from tests.web.stack import shipped_config

ROUNDS = 3
LINES = 20_000
GATE_ROUNDS, SECONDS = 7, 1  # short and many, so that a slow spell of the machine touches every case
TAILER_TARGET, GATE_TARGET = 10, 0.5
GATED, PLAIN, ORIGIN, GATE = 80, 81, 8080, 8081
AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130.0",
    "Mozilla/5.0 (X11; Linux x86_64; rv:132.0) Gecko/20100101 Firefox/132.0",
    "curl/8.5.0",
)
# Each shape of rule, with a path or an agent that it matches.
SHAPES = (
    (r"GET /section{n}/search/\S*", "/section{n}/search/cats", AGENTS[0]),
    (r"/plugin{n}/(login|admin)\.php", "/plugin{n}/login.php", AGENTS[1]),
    (r"Scraper{n}/\d+\.\d+", "/", "Scraper{n}/2.1"),
    (r"/api/v{n}/.*\| [24]\d\d$", "/api/v{n}/items", AGENTS[2]),
)
REGEXES = [regex.format(n=n) for n in range(25) for regex, _, _ in SHAPES]


def access_log():
    """Ordinary lines from 5,000 clients, of which one in twenty matches a rule."""
    chance = random.Random(1)
    for number in range(LINES):
        path, agent = f"/articles/{chance.getrandbits(48):x}/index.html", chance.choice(AGENTS)
        if number % 20 == 0:
            n = chance.randrange(25)
            path, agent = (part.format(n=n) for part in chance.choice(SHAPES)[1:])
        client = f"198.18.{chance.randrange(20)}.{chance.randrange(250)}"
        yield f"{1.79e9 + number / 100:.3f} {client} GET example.test GET {path} HTTP/1.1 {agent} | 200\n"


def fail2ban_rate(host, log):
    """Lines a second, with its start-up left out."""
    failregex = "\n    ".join(rf"^\s*<ADDR> .*?{regex}" for regex in REGEXES)
    config, one_line = host.folder / "filter.conf", host.folder / "one-line.log"
    config.write_text(f"[Definition]\ndatepattern = ^{{EPOCH}}\nfailregex = {failregex}\n")
    one_line.write_text(log.read_text().partition("\n")[0] + "\n")
    seconds = []
    for path in (one_line, log):
        started = time.monotonic()
        report = host.run("fail2ban-regex", "--print-no-missed", "--usedns", "no", path, config).stdout
        seconds.append(time.monotonic() - started)
    assert f" {LINES // 20} matched" in report, report[-500:]
    return LINES / (seconds[1] - seconds[0])


def tailer_rate(inline, log, followed):
    """Lines a second through a running daemon, from the write until all are counted."""

    def progress():
        return ask(inline.state_dir, "status")["web"]["access_log"]

    copies, before = 15, progress()
    followed.write_text("")
    time.sleep(0.2)
    lines, started = log.read_bytes() * copies, time.monotonic()
    followed.write_bytes(lines)
    wait_for(
        lambda: time.sleep(0.05) or progress()["lines"] - before["lines"] == copies * LINES, "the tailer"
    )
    seconds = time.monotonic() - started
    assert progress()["matches"] - before["matches"] == copies * LINES // 20
    return copies * LINES / seconds


def compare_tailers(host):
    log, followed = host.folder / "sample.log", host.folder / "access.log"
    log.write_text("".join(access_log()))
    followed.touch()
    rules = "".join(
        f"[[http.rule]]\nregex = '{regex}'\nhits_per_interval = 50\ndecision = 'deny'\n" for regex in REGEXES
    )
    inline = Inline(host, f'[http]\naccess_log = "{followed}"\n{rules}').start()
    ours = statistics.median(tailer_rate(inline, log, followed) for _ in range(ROUNDS))
    inline.stop()
    theirs = fail2ban_rate(host, log)
    print(f"Log lines a second, {len(REGEXES)} rules: Inline {ours:,.0f}, fail2ban-regex {theirs:,.0f}")
    print(f"  ratio {ours / theirs:.1f} (target {TAILER_TARGET} or more)")


def start_web_servers(host, state_dir):
    """The origin, and nginx with the shipped config. Its second port differs only in not asking the gate."""
    start_nginx(host, f'server {{ listen {ORIGIN}; keepalive_requests 100000; return 200 "{"x" * 1000}"; }}')
    config = shipped_config(GATED, GATE, ORIGIN, host.folder / "nginx.log", state_dir)
    site = config[config.rindex("server {") : config.index("location / {")].replace(
        f":{GATED};", f":{PLAIN};"
    )
    start_nginx(host, f"{config}\n{site} location / {{ proxy_pass http://inline_origin; }} }}")


def browser_headers(host, name):
    """What a returning visitor sends, having solved any challenge."""
    headers = ["-H", f"Host: {name}", "-H", f"User-Agent: {AGENTS[0]}", "-H", "Accept: text/html,*/*;q=0.8"]
    first = host.run("curl", "-si", "--noproxy", "*", *headers, "http://127.0.0.1/").stdout
    cookies = [re.search(r"deflect_session=\w+", first)[0]]
    if "data-puzzle" in first:
        cookies.append(f"deflect_challenge3={solution_to(first)}")
    return [*headers, "-H", f"Cookie: {'; '.join(cookies)}"]


def load(host, port, headers):
    """The requests that were answered, and their rate."""
    report = host.run(
        "wrk", "-t1", "-c64", f"-d{SECONDS}", *headers, f"http://127.0.0.1:{port}/a/page"
    ).stdout
    is_known = any(header.startswith("Cookie") for header in headers)
    answered = int(re.search(r"(\d+) requests in", report)[1])
    refused = sum(map(int, re.findall(r"Non-2xx or 3xx responses: (\d+)", report)))
    assert refused == (0 if is_known else answered) and "Socket errors" not in report, report
    return answered, float(re.search(r"Requests/sec:\s*(\S+)", report)[1])


def compare_gates(host):
    inline = Inline(
        host,
        """
        decisions.deny = ["203.0.113.0/24"]
        [http]
        challenge.max_requests_per_minute = 1_000_000_000
        site = [
            { names = ["hard.example.test"], challenge = "no_block" },
            { names = ["auto.example.test"], challenge = "auto", auto_requests_per_second = 1_000_000 },
        ]
        """,
    ).start()
    start_web_servers(host, inline.state_dir)
    cases = {
        "without the gate": (PLAIN, browser_headers(host, "example.test")),
        "with the gate": (GATED, browser_headers(host, "example.test")),
        "watching for a flood": (GATED, browser_headers(host, "auto.example.test")),
        "with a solved challenge": (GATED, browser_headers(host, "hard.example.test")),
        "serving the challenge": (GATED, ["-H", "Host: hard.example.test"]),
    }
    loads = [[load(host, *case) for case in cases.values()] for _ in range(GATE_ROUNDS)]
    rounds = [[rate for _, rate in each] for each in loads]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    # A gate that failed open would look quick.
    gated = sum(answered for each in loads for answered, _ in each[1:])
    wait_for(lambda: inline.metric("inline_web_requests_total") >= gated, "the gate to have judged them all")
    print(f"Requests a second through nginx (target for the ratio: {GATE_TARGET} or more)")
    for number, (name, rate) in enumerate(zip(cases, rates, strict=True)):
        ratio = statistics.median(each[number] / each[0] for each in rounds)
        print(f"  {name:24} {rate:8,.0f}  ratio {ratio:.2f}")


def main():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    parts = {"tailer": compare_tailers, "gate": compare_gates}
    for name in sys.argv[1:] or parts:
        with Lab() as lab:
            parts[name](lab.gateway)


if __name__ == "__main__":
    main()
