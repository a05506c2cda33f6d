"""One tab in a real Chromium or Firefox, with the same few verbs for both."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from playwright.sync_api import Error

from inline.lab.host import wait_for

PATIENCE = 60
ELEMENT = "element-6066-11e4-a52e-4f735466cecf"  # WebDriver's key for a reference to one
FIREFOX_PREFERENCES = {
    "marionette.port": 0,
    # Names under .test lead to loopback. All others go to a proxy that is not there, and so nowhere.
    "network.dns.forceResolve": "127.0.0.1",
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.no_proxies_on": ".test",
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
    "network.trr.mode": 5,
    "network.dns.native_https_query": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.security.https_first": False,
    "dom.disable_open_during_load": False,
    "dom.popup_maximum": 100,
}


class Tab:
    def wait_until(self, expression):
        def value():
            with suppress(Error):  # the page is being replaced
                return self.run(expression)

        return wait_for(value, expression, PATIENCE)

    def in_frame(self, expression):
        with suppress(Error):
            return self._in_frame(expression)

    def answer_prompts(self):
        """Chromium shows none."""

    def shows(self, text):
        return self.wait_until(f"document.body.innerText.includes({json.dumps(text)})")

    def go(self, url):
        """Returns once the page that was there has gone."""
        self.run("window.isOld = true")
        self._go(url)
        self.wait_until("!window.isOld")


class ChromiumTab(Tab):
    def __init__(self, page):
        self._page = page
        self.run, self.click, self.choose_file = page.evaluate, page.click, page.set_input_files

    def _go(self, url):
        self._page.goto(url, wait_until="commit")

    def stop(self):
        self._page.context.new_cdp_session(self._page).send("Page.stopLoading")

    def reload(self):
        self._page.reload(wait_until="commit")

    def _in_frame(self, expression):
        return self._page.frames[-1].evaluate(expression)

    def type(self, selector, text):
        self._page.type(selector, text)


class FirefoxTab(Tab):
    """Speaks Marionette: each message is its length, a colon and JSON."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()
        # Firefox asks before it sends a form again, and this visitor says yes.
        session = {
            "acceptInsecureCerts": True,
            "pageLoadStrategy": "none",
            "unhandledPromptBehavior": "accept",
        }
        self._ask("NewSession", **session)

    def run(self, expression):
        return self._ask("ExecuteScript", script=f"return ({expression})", args=[])["value"]

    def click(self, selector):
        self._ask("ElementClick", id=self._find(selector))

    def type(self, selector, text):
        self._ask("ElementSendKeys", id=self._find(selector), text=str(text).replace("\n", "\ue007"))

    choose_file = type

    def _go(self, url):
        self._ask("Navigate", url=url)

    def answer_prompts(self):
        time.sleep(2)  # as a person would
        self._ask("GetTitle")  # any command does it

    def reload(self):
        self._ask("Refresh")

    def stop(self):
        self.run("stop()")

    def _in_frame(self, expression):
        self._ask("SwitchToFrame", id=0)
        try:
            return self.run(expression)
        finally:
            self._ask("SwitchToFrame", id=None)

    def _find(self, selector):
        return self._ask("FindElement", using="css selector", value=selector)["value"][ELEMENT]

    def _ask(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        if error:
            raise Error(f"{command}: {error['message']}")
        return result

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1).strip(b":"), b""))
        return json.loads(self._stream.read(int(length)))


@contextmanager
def firefox_tab():
    program = shutil.which("firefox-esr")
    assert program, "these tests need firefox-esr on PATH"
    with ExitStack() as stack:
        profile = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        nowhere = stack.enter_context(socket.socket())
        nowhere.bind(("127.0.0.1", 0))
        ports = dict.fromkeys(("network.proxy.http_port", "network.proxy.ssl_port"), nowhere.getsockname()[1])
        preferences = (json.dumps(pair)[1:-1] for pair in (FIREFOX_PREFERENCES | ports).items())
        (profile / "user.js").write_text("".join(f"user_pref({each});\n" for each in preferences))
        words = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen(words, env={"HOME": str(profile)}, **quiet))
        stack.callback(process.terminate)
        note = profile / "MarionetteActivePort"
        port = wait_for(lambda: note.exists() and note.read_text(), "Firefox to start", PATIENCE)
        yield FirefoxTab(stack.enter_context(socket.create_connection(("127.0.0.1", int(port)), PATIENCE)))
