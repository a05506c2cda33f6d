"""Lists what programs can use of Inline, one name to a line.

A snapshot is what a release added to this list, as far as its `--help` and its docs show it. To make one, run
this file as root with that release's Python, from outside any checkout: `python survey.py ITS_DOCS_FOLDER`.
So it imports nothing from the tests.
"""

import http.client
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import dns.message
import typer.main

import inline
from inline.cli import build_app
from inline.lab import plan
from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.network import Lab
from inline.lab.stamp import udp
from inline.rules import Rules

HERE = Path(__file__).parent
CASES = HERE.parents[1] / "pcaps"
LAB_MODULES = ("network", "host", "gateway", "link", "stamp")
VICTIM = "198.19.0.7"
GATE_PORT, ADMIN_PORT = 8081, 8082
LIVE_RULES = f"""
    [dns]
    responses_per_second = 1
    [tcp]
    [decisions]
    challenge = ["198.19.0.0/24"]
    [http]
    listen = "127.0.0.1:{GATE_PORT}"
    admin_listen = "127.0.0.1:{ADMIN_PORT}"
"""
KEYED_BY_DATA = ("sets", "stopped_by", "names")
LISTINGS = (
    *("top", "attacks", "doctor", "firewall show", "filters list"),
    *("decisions list", "decisions export", "decisions log"),
)
LOG_RULES = '[[http.rule]]\nregex = "GET"\nhits_per_interval = 0\ninterval = 60\ndecision = "block"\n'
LOG_LINE = '198.18.0.7 - - [01/Jan/2026:00:00:00 +0000] "GET / HTTP/1.1" 200 5 "-" "curl"\n'


def released(part):
    lines = [line for path in HERE.glob("*.txt") for line in path.read_text().splitlines()]
    return {name for each, name in (line.split(": ", 1) for line in lines) if each == part.__name__}


def missing(part, found):
    """The names in this part of any snapshot that are not among those found."""
    assert released(part)
    return sorted(released(part) - set(found))


def commands(command=None, path="inline"):
    command = command or typer.main.get_command(build_app([]))
    yield path
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def rule_keys():
    schema = Rules.model_json_schema()

    def walk(node, path):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        yield from (f"{path} = {json.dumps(choice)}" for choice in node.get("enum", ()))
        for name, inner in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(inner, f"{path}.{name}")
        for inner in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from walk(inner, path)

    return (key.removeprefix(".") for key in walk(schema, ""))


def metrics():
    names = (module.name for module in pkgutil.walk_packages(inline.__path__, "inline."))
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    # The registry is not in the same module in every release.
    registry = next(each.METRICS for each in modules if isinstance(getattr(each, "METRICS", None), dict))
    for name, metric in registry.items():
        yield f"{name} {metric.kind}"
        yield from (f"{name}{{{label}}}" for label in metric.labels)


def python_names():
    def members(owner, path, module):
        for name in dir(owner):
            member = inspect.getattr_static(owner, name)
            function = member.fget if isinstance(member, property) else member
            is_public = not name.startswith("_") or name in ("__init__", "__enter__")
            if not is_public or getattr(function, "__module__", None) != module:
                continue
            yield f"{path}.{name}"
            if inspect.isclass(member):
                yield from members(member, f"{path}.{name}", module)
            elif inspect.isfunction(member):
                yield from (f"{path}.{name}({each})" for each in inspect.signature(member).parameters)

    yield from (f"inline.{name}" for name in dir(inline) if name == "__version__")
    for module in (f"inline.lab.{name}" for name in LAB_MODULES):
        yield from members(importlib.import_module(module), module, module)


def keys_of(value, path):
    """Such as `status.workers[].pid`."""
    if isinstance(value, list):
        for each in value:
            yield from keys_of(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA:
                yield from keys_of(inner, f"{path}.{key}")


def keys_printed(name, *words):
    done = subprocess.run([*INLINE, *words, "--json"], capture_output=True, text=True, timeout=100)
    assert done.stdout, done.stderr
    return keys_of(json.loads(done.stdout), name)


def offline_json():
    capture, rules = CASES / "reflection/capture.pcap", ("--rules", CASES / "reflection/rules.toml")
    with tempfile.TemporaryDirectory() as name:
        log, log_rules, flood, verdicts = (Path(name, each) for each in ("log", "toml", "a.pcap", "verdicts"))
        log.write_text(LOG_LINE)
        log_rules.write_text(LOG_RULES)
        mix = ("--rate", "400", "--seconds", "4", "--mix", "20", "--calm", "15", "--family", "4")
        yield from keys_printed("lab generate", "lab", "generate", "reflection", flood, *mix)
        yield from keys_printed("check", "check", *rules)
        against = ("--against", log_rules, "--verdicts", verdicts)
        yield from keys_printed("replay", "replay", flood, *rules, *against)
        yield from keys_of([*map(json.loads, verdicts.read_text().splitlines())], "replay --verdicts")
        yield from keys_printed("replay LOG", "replay", log, "--rules", log_rules)
        yield from keys_printed("explain", "explain", capture, "22", *rules)
        yield from keys_printed("tune", "tune", flood, "--attack", capture)


def notifications():
    with tempfile.TemporaryDirectory() as name:
        rules, sent = Path(name, "rules.toml"), Path(name, "event")
        rules.write_text(f'[[notify]]\ncommand = ["tee", "{sent}"]\n')
        for event in ("attack_ended", "fault"):
            yield from keys_printed("notify test", "notify", "test", "--event", event, "--rules", rules)
            yield from keys_of(json.loads(sent.read_text()), event)


def live():
    """What needs a running daemon: the JSON of its commands, and its HTTP routes."""
    with Lab() as lab:
        daemon = Inline(lab.gateway, LIVE_RULES).start()
        listed = lab.folder / "list.txt"
        listed.write_text("203.0.113.8\n")
        answer = dns.message.make_response(dns.message.make_query("example.test", "A")).to_wire()
        Flood(lab.server, [udp((plan.SERVER.v4, 53), (VICTIM, 5353), answer)], rate=300, seconds=120)

        def keys(name, *words):
            printed = daemon.cli(*name.split(), *words, "--json", check=False)
            assert printed.stdout, printed.stderr
            return keys_of(json.loads(printed.stdout), name)

        def status_in_a_flood():
            status = daemon.json("status")
            return status if status["attacks"] and status["heaviest"] and status["web"].get("pid") else None

        yield from keys("decisions add", VICTIM, "--type", "deny", "--site", "example.test")
        yield from keys("decisions import", listed)
        yield from keys_of(wait_for(status_in_a_flood, "the flood to be seen"), "status")
        yield from keys("why", VICTIM)
        yield from keys("filters add", "--protocol", "udp", "--source-port", "1900", "--limit", "5")
        yield from keys("attacks show", daemon.json("attacks")[0]["id"])
        for name in LISTINGS:
            yield from keys(name)
        yield from keys("filters delete", "--all")
        yield from routes(lab.gateway)
        yield from keys("decisions delete", "--all")
        yield from keys("reload", "--confirm", "5m")
        yield from keys("confirm")


def routes(host):
    def ask(port, method, target, headers=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.sock = host.connect("127.0.0.1", port, timeout=30)
            connection.request(method, target, headers=headers or {})
            response = connection.getresponse()
            body = response.read()
        route = f"{method} {target.partition('?')[0]}"
        yield f"{route} {response.status}"
        yield from (f"{route} {name.lower()}" for name in response.headers if name.lower().startswith("x-"))
        if "json" in response.getheader("Content-Type", ""):
            yield from keys_of(json.loads(body), route)

    visit = {"X-Requested-Host": "example.test", "X-Requested-Path": "/", "Accept": "text/html"}
    for client in ("198.18.0.1", "198.19.0.8", VICTIM):  # granted, challenged and denied
        yield from ask(GATE_PORT, "GET", "/auth_request", visit | {"X-Client-IP": client})
    for target in ("/info", "/decision_lists", "/rate_limit_states", "/ipset/list"):
        yield from ask(ADMIN_PORT, "GET", target)
    yield from ask(ADMIN_PORT, "GET", "/is_banned?ip=203.0.113.8")
    yield from ask(ADMIN_PORT, "GET", "/banned?domain=example.test")
    yield from ask(ADMIN_PORT, "POST", "/unban?ip=203.0.113.8")


def lab_json():
    case = CASES / "reflection"
    rules = ("--rules", case / "rules.toml")
    yield from keys_printed("lab replay", "lab", "replay", case / "capture.pcap", *rules)
    yield from keys_printed("lab demo", "lab", "demo", "reflection", "--seconds", "1", *rules)


OFFLINE = (commands, rule_keys, metrics, python_names, offline_json, notifications)


def snapshot(docs):
    shown = set(words_of(" ".join(page.read_text() for page in docs.glob("*.md"))))
    for part in (*OFFLINE, live, lab_json):
        for name in sorted(set(part()) - released(part)):
            if part is commands or shown.issuperset(words_of(name)):
                yield f"{part.__name__}: {name}\n"


def words_of(text):
    return re.findall(r"\w+", text.lower())


if __name__ == "__main__":
    (HERE / f"{inline.__version__}.txt").write_text("".join(snapshot(Path(sys.argv[1]))))
