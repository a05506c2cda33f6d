"""A child process that does what a test tells it to."""

import os
import select
import signal
import sys
import time

from inline.child import Parent


def apply(parent, ticket, command):
    match command:
        case "echo", value:
            parent.answer(ticket, value)
        case "pieces", pieces:
            for number, piece in enumerate(pieces, 1):
                parent.answer(ticket, piece, more=number < len(pieces))
        case "refuse", reason:
            parent.refuse(ticket, reason)
        case "sleep", seconds:
            time.sleep(seconds)
            parent.answer(ticket, "done")
        case "stop", _:
            os.kill(os.getpid(), signal.SIGSTOP)
        case "exit", last_words:
            print(last_words, file=sys.stderr, flush=True)
            os._exit(3)


if __name__ == "__main__":
    parent = Parent()
    apply(parent, *parent.wait_for_command())
    for _ in range(10_000):
        if select.select([parent], [], [], 0.01)[0]:
            for ticket, command in parent.receive():
                apply(parent, ticket, command)
        elif parent.flush():
            parent.beat("alive")
