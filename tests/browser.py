"""Drive a headless Chromium as a user would, through the DevTools protocol on a pipe."""

import base64
import contextlib
import io
import itertools
import json
import os
import select
import shutil
import subprocess

import matplotlib.image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = """
headless remote-debugging-pipe disable-gpu disable-quic no-first-run disable-background-networking
disable-component-update disable-sync
"""
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowUp": 38, "ArrowDown": 40}


@contextlib.contextmanager
def chromium(profile):
    flags = [*_FLAGS.split(), f"user-data-dir={profile}", *["no-sandbox"] * (os.geteuid() == 0)]
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", CHROMIUM, *(f"--{x}" for x in flags)]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    def __init__(self, process):
        self._process, self._ids, self._unread = process, itertools.count(1), b""
        self._session, self._events = {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def send(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != message["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, path, *, scripts=True, scheme="light", size=(1200, 1400)):
        width, height = size
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **screen)
        self.send("Emulation.setScriptExecutionDisabled", value=not scripts)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.send("Emulation.setEmulatedMedia", features=[colours])
        self._events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self.events("Page.loadEventFired"):
            self._receive()

    def events(self, *methods):
        """Return the parameters of these events, since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") in methods]

    def evaluate(self, code):
        reply = self.send(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        """Return a JavaScript expression of `x`, for each element `x` that is displayed."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(x => x.checkVisibility()).map(x => {expression})")

    def press(self, *keys):
        for key in keys:
            event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
            self.send(
                "Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event
            )
            self.send("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, text):
        self.send("Input.insertText", text=text)

    def click(self, selector):
        element = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{element}.scrollIntoView({{block: 'center'}})")
        box = self.evaluate(f"{element}.getBoundingClientRect().toJSON()")
        centre = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **centre)

    def screenshot(self):
        """Return the screen as rows of red, green and blue, from 0 to 1."""
        png = base64.b64decode(self.send("Page.captureScreenshot")["data"])
        return matplotlib.image.imread(io.BytesIO(png))[..., :3]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium is silent"
            received = self._process.stdout.read(1 << 20)
            assert received, "Chromium has exited"
            self._unread += received
        message, self._unread = self._unread.split(b"\0", 1)
        self._events.append(json.loads(message))
        return self._events[-1]
