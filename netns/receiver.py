"""A `[[notify]]` command that keeps what it is told."""

import json

from inline.lab.host import wait_for


class Receiver:
    def __init__(self, lab):
        self._path = lab.folder / "events.jsonl"
        self._path.touch()
        self.rules = f'[[notify]]\ncommand = ["tee", "-a", "{self._path}"]\n'

    def events(self, name):
        whole_lines = self._path.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if event["event"] == name]

    def faults(self):
        return [event["fault"]["kind"] for event in self.events("fault")]

    def wait_for(self, name, seconds=30):
        return wait_for(lambda: self.events(name), name, seconds)[0]
