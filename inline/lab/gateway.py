"""`inline run` in the lab's gateway."""

import http.client
import json
import re
import subprocess
import sys
from contextlib import closing
from typing import Any

import tomlkit
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from inline.lab import plan
from inline.lab.host import Host, Process, Word

INLINE = (sys.executable, "-m", "inline")
METRICS = ("127.0.0.1", 9153)
VERDICTS = ("inline_verdicts_total", "inline_kernel_verdicts_total")


class Inline:
    """Inline with the given rules. Unless they say otherwise, it protects the lab's servers.

    Its state always goes in the lab's folder, and its metrics are always on.
    """

    process: Process
    launcher: tuple[str, ...] = ()  # a command that starts it

    def __init__(self, host: Host, rules: str) -> None:
        self.host = host
        self.rules_path = host.folder / f"{host.name}-rules.toml"
        self.state_dir = host.folder / f"{host.name}-state"
        self.write_rules(rules)

    def write_rules(self, rules: str) -> None:
        document = tomlkit.parse(rules).unwrap()
        gateway = document.setdefault("gateway", {})
        gateway["servers"] = gateway.get("servers") or list(plan.SERVERS)
        gateway.pop("state-dir", None)
        gateway["state_dir"] = str(self.state_dir)
        document["metrics"] = {"listen": "{}:{}".format(*METRICS)}
        self.rules_path.write_text(tomlkit.dumps(document))

    def start(self, *options: str) -> "Inline":
        """Start it, or start it again, and wait until it judges packets."""
        self.process = self.host.start(*self.launcher, *INLINE, "run", "--rules", self.rules_path, *options)
        self.process.wait_until(lambda: re.search(r"\bready\b", self.process.log), "Inline to start")
        return self

    def stop(self) -> int:
        return self.process.stop()

    def cli(self, *words: Word, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.host.run(*INLINE, *words, "--rules", self.rules_path, check=check)

    def json(self, *words: Word) -> Any:
        return json.loads(self.cli(*words, "--json").stdout)

    def scrape(self) -> str:
        with closing(http.client.HTTPConnection(*METRICS)) as connection:
            connection.sock = self.host.connect(*METRICS, timeout=30)
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def samples(self) -> list[Sample]:
        families = text_string_to_metric_families(self.scrape())
        return [sample for family in families for sample in family.samples]

    def verdicts(self, **labels: str) -> float:
        """The workers' and the kernel's together."""
        return sum(self.metric(name, **labels) for name in VERDICTS)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )
