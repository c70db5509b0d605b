"""Opens a page in Chromium, and asks it what it shows."""

import html
import json
import re
import shutil
import subprocess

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


def look_at(page, scratch, actions=""):
    """`actions` is JavaScript that uses the page first. What it returns is seen as `done`."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("Chromium is not installed")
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
