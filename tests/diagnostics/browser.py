"""Drives headless Chromium through its debugging pipe, so the tests need no driver and no port."""

import itertools
import json
import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe",
)  # fmt: skip


class Browser:
    """`problems` has each script error and refused load, and `requests` each address that a page asked for."""

    def __init__(self, folder):
        flags = *FLAGS, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._numbers, self._unread, self._session, self._events = itertools.count(1), b"", {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setDeviceMetricsOverride", width=1440, height=900, deviceScaleFactor=1, mobile=False)

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read(1 << 20)
            assert more, "Chromium has exited"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        self._events.append(message := json.loads(text))
        return message

    def send(self, method, **params):
        message = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != message["id"]:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _seen(self, *methods):
        return [each["params"] for each in self._events if each.get("method") in methods]

    def open(self, path):
        self._events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.textContent)")

    def click(self, selector, text=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        chosen = f"{found}.find(each => each.textContent.includes({json.dumps(text)}))"
        self.evaluate(f"{chosen}.dispatchEvent(new MouseEvent('click', {{bubbles: true}}))")

    @property
    def problems(self):
        return self._seen("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")

    @property
    def requests(self):
        return [each["request"]["url"] for each in self._seen("Network.requestWillBeSent")]

    def close(self):
        self._process.stdin.close()  # Chromium exits when its pipe does.
        self._process.wait()
        self._process.stdout.close()
