"""Opens a page in Chromium, and asks it what it shows."""

import base64
import html
import itertools
import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

_LOOK = """<script>addEventListener("load", () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const done = (() => { ACTIONS })();
  document.body.dataset.seen = JSON.stringify({
    done,
    text: document.body.innerText,
    images: all("img").map((image) => image.naturalWidth),
    videos: all("video").map((video) => video.videoWidth),
    scripts: all("script").length - 1,
    outside: all("[src], link[href]").filter((part) => !part.src?.startsWith("data:")).length,
    overflows: document.documentElement.scrollWidth > innerWidth,
  });
});</script>"""
_FLAGS = "--headless --disable-gpu --no-sandbox --no-first-run --disable-background-networking --disable-sync"


_LIVE_FLAGS = (
    "--headless --no-sandbox --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --use-angle=swiftshader --enable-unsafe-swiftshader --remote-debugging-port=0"
)
# WebGL in software takes seconds for a frame, so it draws only for a screenshot.
_FEW_FRAMES = """
requestAnimationFrame = (draw) => setTimeout(() => { draw(performance.now()); window.frame++ }, 150);
window.frame = 0;
const gl = WebGL2RenderingContext.prototype;
for (const name of ["clear", "drawArrays", "drawElements", "drawElementsInstanced"]) {
  const draw = gl[name];
  gl[name] = function (...given) { if (window.drawing) draw.apply(this, given) };
}"""


def _chromium():
    return (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    )


def look_at(page, scratch, actions=""):
    """`actions` is JavaScript that uses the page first. What it returns is seen as `done`."""
    browser = _chromium()
    script = _LOOK.replace("ACTIONS", actions)
    (copy := scratch / "page.html").write_text(page.read_text().replace("</body>", script + "</body>"))
    own = [
        "--disable-component-update",
        f"--user-data-dir={scratch / 'profile'}",
        "--dump-dom",
        copy.as_uri(),
    ]
    document = subprocess.run(
        [browser, *_FLAGS.split(), *own], capture_output=True, text=True, check=True
    ).stdout
    return json.loads(html.unescape(re.search('data-seen="([^"]*)"', document)[1]))


def until(condition, seconds=60):
    """The limit is only against a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


class Tab:
    """A live page, which gets real pointer events through Chromium's debugging protocol."""

    def __init__(self, connection):
        self._connection, self._numbers, self.events = connection, itertools.count(), []

    def call(self, method, **parameters):
        number = next(self._numbers)
        self._connection.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (answer := json.loads(self._connection.recv())).get("id") != number:
            self.events.append(answer)
        return answer["result"]

    def evaluate(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def text(self):
        return self.evaluate("document.body?.innerText") or ""

    def pointer(self, kind, place, pressed=True):
        state = {"button": "left", "buttons": 1, "clickCount": 1} if pressed else {}
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=place[0], y=place[1], **state)

    def click(self, label):
        """Wait until a button with this label can be pressed, and press it."""
        button = (
            f"[...document.querySelectorAll('button')].find(b => b.innerText == {label!r} && !b.disabled)"
        )
        place = f"{button}?.getBoundingClientRect().toJSON()"
        until(lambda: self.evaluate(place))
        self.wait_for_frames(2)  # the buttons around it may still be arriving
        box = self.evaluate(place)
        for kind in ("Pressed", "Released"):
            self.pointer(kind, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))

    def wait_for_frames(self, count=4):
        last = self.evaluate("frame") + count
        until(lambda: self.evaluate("frame") >= last)

    def screenshot(self, path):
        self.evaluate("drawing = true")
        self.wait_for_frames(3)
        self.evaluate("drawing = false")
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextmanager
def open_tab(address, scratch, size=(1000, 640)):
    """Open a page of this machine. No other name resolves, so nothing can leave it."""
    from urllib.request import ProxyHandler, build_opener

    from websockets.sync.client import connect

    own = [f"--user-data-dir={scratch}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    command = [_chromium(), *_LIVE_FLAGS.split(), *own, "--no-proxy-server", "about:blank"]
    scratch.mkdir(exist_ok=True)
    (file := scratch / "DevToolsActivePort").unlink(missing_ok=True)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
        try:
            listing = f"http://127.0.0.1:{until(lambda: file.exists() and file.read_text().split())[0]}/json"
            read = build_opener(ProxyHandler({})).open
            page = until(lambda: [each for each in json.load(read(listing)) if each["type"] == "page"])[0]
            with connect(page["webSocketDebuggerUrl"], max_size=None, proxy=None, ping_interval=None) as link:
                tab, screen = Tab(link), {"deviceScaleFactor": 1, "mobile": False}
                for domain in ("Page", "Network", "Log"):
                    tab.call(f"{domain}.enable")
                tab.call("Emulation.setDeviceMetricsOverride", width=size[0], height=size[1], **screen)
                tab.call("Page.addScriptToEvaluateOnNewDocument", source=_FEW_FRAMES)
                tab.call("Page.navigate", url=address)
                yield tab
        finally:
            browser.terminate()
