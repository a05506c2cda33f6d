"""Banjax's score of what a browser says about itself. It is reported in headers, and decides nothing."""

import base64
import hashlib
import json
from typing import Any
from urllib.parse import unquote

INTEGRITY_COOKIE = "deflect_integrity"
# nginx allows 4 KiB for an answer's headers. More would be a 502, which fails open.
MAX_PAYLOAD = 1500
SOFTWARE_RENDERERS = ("swiftshader", "llvmpipe", "mesa")
POINTS = {
    "webdriver": 10,
    "gpu_renderer": 7,
    "no_plugins": 3,
    "zero_lang": 3,
    "low_cpu": 2,
    "low_memory": 2,
    "fullscreen": 2,
    "color_depth": 1,
    "small_screen": 1,
}
FINGERPRINTED = (
    *("platform", "timezone", "language", "languages", "cpu", "memory", "colorDepth", "langLength"),
    *("screen", "gpuRenderer", "canvasFp", "webglFp", "mathFp", "webdriver", "hasPlugins", "webcam"),
)


def bot_headers(cookie: str) -> str:
    if not cookie:
        return _score(1, "no_payload")
    try:
        payload = json.loads(base64.b64decode(unquote(cookie[: 2 * MAX_PAYLOAD]).replace(" ", "+")))
        whole = json.dumps(payload, separators=(",", ":"))  # ASCII, with control characters escaped
        signs, fingerprint = _signs(payload), _fingerprint(payload)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return _score(1, "err_payload")
    if len(whole) > MAX_PAYLOAD:
        return _score(1, "err_payload")
    score = sum(POINTS[sign] for sign in signs) / sum(POINTS.values())
    return (
        _score(score, max(signs, key=POINTS.__getitem__, default=""))
        + f"X-Banjax-Bot-Fingerprint: {fingerprint}\r\nX-Banjax-Bot-Fingerprint-Full: {whole}\r\n"
    )


def _score(score: float, top_factor: str) -> str:
    return f"X-Banjax-Bot-Score: {score:f}\r\nX-Banjax-Bot-Score-Top-Factor: {top_factor}\r\n"


def _screen(payload: dict[str, Any]) -> tuple[int, int]:
    screen = payload.get("screen", {})
    return screen.get("width", 0), screen.get("height", 0)


def _signs(payload: dict[str, Any]) -> list[str]:
    (width, height), window = _screen(payload), payload.get("window", {})
    shown = {
        "webdriver": payload.get("webdriver"),
        "gpu_renderer": any(name in payload.get("gpuRenderer", "").lower() for name in SOFTWARE_RENDERERS),
        "no_plugins": not payload.get("hasPlugins"),
        "zero_lang": not payload.get("langLength"),
        "low_cpu": payload.get("cpu", 0) <= 2,
        "low_memory": payload.get("memory", 0) <= 2,
        "fullscreen": (width, height) == (window.get("innerWidth"), window.get("innerHeight")),
        "color_depth": payload.get("colorDepth", 0) < 24,
        "small_screen": width < 1000 or height < 700,
    }
    return [sign for sign, is_shown in shown.items() if is_shown]


def _fingerprint(payload: dict[str, Any]) -> str:
    fields = payload | {
        "languages": ",".join(payload.get("languages", ())),
        "screen": "{}x{}".format(*_screen(payload)),
    }
    values = (fields.get(name, "") for name in FINGERPRINTED)
    joined = "|".join(value if isinstance(value, str) else json.dumps(value) for value in values)
    return hashlib.sha256(joined.encode()).hexdigest()
