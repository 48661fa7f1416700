"""A browser for the tests of the report page."""

import json
import os
import select
import subprocess


class Browser:
    """Headless Chromium, driven over its DevTools pipe."""

    def __init__(self, program, profile):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        flags += "--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1200,900"
        flags += " --no-sandbox" * (os.geteuid() == 0)
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(
            command + flags.split(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.unread, self.session, self.events = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 90)[0], "Chromium does not answer"
            data = self.process.stdout.read(2**16)
            assert data, "Chromium has exited"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        while "id" not in (message := self.receive()):
            pass
        return message["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, folder):
        self.events.clear()
        self.call("Page.navigate", url=(folder / "report.html").as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()
        assert self.seen("Runtime.exceptionThrown", "Log.entryAdded") == []

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.textContent.trim()"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def choose(self, field, value):
        self.each(field, f"(e.value = {json.dumps(value)}, e.dispatchEvent(new Event('input', {{bubbles: true}})))")

    def close(self):
        try:
            self.process.communicate(timeout=20)  # it exits when the pipe closes
        finally:
            self.process.kill()
