"""`inline top` on a real terminal, and the evidence of the attack that it shows."""

import os
import pty
import re
import select
import termios

from inline.lab import plan
from inline.lab.gateway import INLINE
from inline.lab.host import wait_for
from inline.lab.link import Flood
from netns import forged
from netns.servers import start_bind

ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
LEAVE_SCREEN = "\x1b[?1049l"


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (30, 110))
        self.output = b""

    def shows(self, pattern):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.output += os.read(self.keyboard, 1 << 16)
        return re.search(pattern, ESCAPES.sub("", self.output.decode(errors="replace")))


def test_top_follows_an_attack_whose_evidence_replays(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline("evidence.packets = 200\n[dns]\nresponses_per_second = 5")
    terminal = Terminal()
    settings = termios.tcgetattr(terminal.device)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    command = (*INLINE, "top", "--rules", inline.rules_path, "--interval", "0.5")
    top = lab.gateway.start(*command, env=os.environ | {"TERM": "xterm"}, **streams)
    top.wait_until(lambda: terminal.shows("No attack"), "the first frame")

    queries = forged.queries(100, r"\027[2J.wild.example.test", sources="198.19.5.0/24")
    with Flood(lab.client, queries, rate=500, seconds=60):
        for pattern in (
            rf"ATTACK +DNS .* on {plan.SERVER.v4}",
            r"drop +[1-9]",
            r"198\.19\.5\.0/24 +\S+ +dns_response_rate",
            r"100% 198\.19\.5\.0/24 +100% \\027\\0912j\.wild\.example\.test",
        ):
            top.wait_until(lambda pattern=pattern: terminal.shows(pattern), pattern)
        [evidence] = wait_for(lambda: list(inline.state_dir.glob("evidence/*.pcap")), "the evidence")
        assert inline.json("top", "--interval", "0.5")["verdicts"]["drop"] > 0

    inline.stop()
    top.wait_until(lambda: terminal.shows("Trying again"), "word that the daemon has gone")
    os.write(terminal.keyboard, b"q")
    wait_for(lambda: not terminal.shows("Traceback") and top.poll() is not None, "top to quit")
    assert top.returncode == 0 and termios.tcgetattr(terminal.device) == settings
    wait_for(lambda: terminal.shows("") and LEAVE_SCREEN.encode() in terminal.output, "the old screen")
    assert inline.json("replay", evidence)["reasons"]["dns_response_rate"] > 0
    os.close(terminal.keyboard)
    os.close(terminal.device)
