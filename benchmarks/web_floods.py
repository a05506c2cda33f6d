"""What visitors meet in a flood of random URLs, and during each thing that could stall the gate.

It runs on loopback, and needs no root: python -m benchmarks.web_floods
"""

import math
import multiprocessing
import random
import resource
import socket
import string
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

from inline.decisions.model import Decision
from inline.decisions.prefix import Prefix
from inline.web.gate.passwords import hash_password
from tests.web.offline import PASSWORD
from tests.web.stack import Stack, fetch

BOTS, RATE, SECONDS, TARGET_SECONDS = 200, 400, 6, 3
RULES, ADDRESSES, IDLE, EDITORS, DECISIONS = 1000, 400_000, 8300, 8, 100_000
LONGEST_PROBE = 120


def flood():
    with Stack() as stack, ThreadPoolExecutor(32) as pool:
        stack.start('site = [{ names = ["example.test"], challenge = "auto" }]').start_nginx()
        cookie = stack.get().headers["Set-Cookie"].partition(";")[0]
        time.sleep(0.5)
        start, chance, bots, visits = time.monotonic(), random.Random(1), [], []

        def bot(number, path):
            return time.monotonic() - start, stack.get(path, source=f"127.0.1.{number % BOTS + 1}").is_origins

        for number in range(RATE * SECONDS):
            time.sleep(max(0, start + number / RATE - time.monotonic()))
            bots.append(pool.submit(bot, number, f"/{chance.getrandbits(64):x}"))
            if number % (RATE // 5) == 0:
                visits.append(pool.submit(stack.get, Cookie=cookie))
        answers = [each.result() for each in bots]
    late = [got_in for at, got_in in answers if at > TARGET_SECONDS]
    first = min((at for at, got_in in answers if not got_in), default=math.inf)
    served = sum(each.result().is_origins for each in visits)
    rate = len(answers) / max(at for at, _ in answers)
    print(f"{rate:.0f} random URLs a second from {BOTS} addresses, at the default threshold")
    print(f"  challenged after {first:.2f} s (target {TARGET_SECONDS} s)")
    print(f"  reached the origin: {sum(got_in for _, got_in in answers)} of {len(answers):,}")
    print(f"  reached the origin after {TARGET_SECONDS} s: {sum(late)} of {len(late):,} (target under 5%)")
    print(f"  an earlier visitor was served {served} of {len(visits)} times")


def probe(port, ready, done, longest):
    """In a process of its own, through nginx. An origin's page would mean that the gate had failed open."""
    deadline = time.monotonic() + LONGEST_PROBE
    while not done.wait(0.005) and (started := time.monotonic()) < deadline:
        assert fetch(port, source="127.0.0.66").status == 403
        longest.value = max(longest.value, time.monotonic() - started) if ready.is_set() else 0
        ready.set()


@contextmanager
def longest_wait(stack, during):
    context = multiprocessing.get_context("forkserver")
    ready, done, longest = context.Event(), context.Event(), context.Value("d")
    process = context.Process(target=probe, args=(stack.port, ready, done, longest))
    process.start()
    try:
        assert ready.wait(30)
        yield
    finally:
        done.set()
        process.join()
    assert process.exitcode == 0
    print(f"  {during:52} {1000 * longest.value:4.0f} ms", flush=True)


def log_in(stack, number):
    details = {"source": f"127.0.2.{number + 1}", "X_Inline_Password": quote(PASSWORD)}
    statuses = (stack.get("/wp-admin", **details).status for _ in range(60))
    return next(status for status in statuses if status != 202)


def stalls():
    chance = random.Random(1)
    words = [["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(3)] for _ in range(RULES)]
    rules = ",".join(f'{{ regex = "{".*".join(each)}!", decision = "deny" }}' for each in words)
    site = f'{{ names = ["*"], protected_paths = ["wp-admin"], password_hash = "{hash_password(PASSWORD)}" }}'
    toml = f'ADMIN\nrule = [{rules}]\nsite = [{site}]\n[decisions]\ndeny = ["127.0.0.66", MORE]'
    addresses = [f"10.{n >> 15}.{n >> 7 & 255}.{2 * n & 255}" for n in range(ADDRESSES)]
    agents = ("! " + " ".join(chance.choice(chance.choice(words)) for _ in range(1000)) for _ in range(200))
    lines = [f"1000.0 192.0.2.1 GET a.test GET / HTTP/1.1 {agent}! | 200\n".encode() for agent in agents]

    print("The longest that another visitor waited (target 100 ms), during")
    with Stack() as stack, ThreadPoolExecutor(EDITORS) as pool:
        stack.start(toml.replace("MORE", "")).start_nginx()
        with longest_wait(stack, "a second of nothing"):
            time.sleep(1)
        with longest_wait(stack, f"{len(lines)} lines of 7 kB, made of the words of {RULES:,} rules"):
            # The probe's own lines are counted too, so only a last one that fires shows that all were read.
            last = f"1000.0 198.18.0.2 GET a.test GET / HTTP/1.1 {' '.join(words[0])}! | 200\n"
            stack.write_log(*lines, last.encode())
            stack.wait_for_status(403, "198.18.0.2")
        with longest_wait(stack, f"{EDITORS} logins at once"):
            assert set(pool.map(log_in, [stack] * EDITORS, range(EDITORS))) == {204}
        with ExitStack() as idle, longest_wait(stack, f"{IDLE:,} idle connections"):
            for _ in range(IDLE):
                idle.enter_context(socket.create_connection(("127.0.0.1", stack.gate)))
            time.sleep(0.5)
        with longest_wait(stack, f"{DECISIONS:,} new decisions, and a listing of them"):
            made = Decision.make("::", "block", now=time.time(), seconds=600, origin="import")
            stack.run(
                stack.decisions.add(
                    made._replace(address=Prefix.parse(each)) for each in addresses[:DECISIONS]
                )
            )
            stack.wait_for_status(403, addresses[DECISIONS - 1])
            assert fetch(stack.admin, "/is_banned?ip=::1").json()["banned"]["Entries"]
        wanted = stack.rules(toml.replace("MORE", ",".join(f'"{each}"' for each in addresses)))
        with longest_wait(stack, f"a reload with {ADDRESSES:,} static addresses"):
            stack.run(stack.web.apply(wanted))
            assert stack.ask(addresses[-1]).status == 403


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * IDLE), most))
    flood()
    stalls()
