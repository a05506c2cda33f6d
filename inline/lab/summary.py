"""What a replay in the lab came to, as JSON and as a table."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from inline.columns import columns
from inline.engine.outcome import VERDICTS
from inline.lab.player import Playback
from inline.lab.script import Script

DIRECTIONS = {"to_servers": False, "to_clients": True}


def summarise(script: Script, playback: Playback) -> dict[str, Any]:
    verdicts = Counter(VERDICTS[verdict] for verdict in playback.verdicts)
    return {
        "frames": script.frames,
        "sent": len(script.packets),
        "left_out": dict(script.left_out),
        "mapped": {
            "servers": len(script.map.servers),
            "clients": len(script.map.clients),
            "prefixes": script.map.prefixes,
        },
        "verdicts": {verdict: verdicts[verdict] for verdict in VERDICTS},
        "reasons": playback.reasons,
        **{name: _direction(script, playback, from_server) for name, from_server in DIRECTIONS.items()},
        "late": playback.late,
    }


def _direction(script: Script, playback: Playback, from_server: bool) -> dict[str, int]:
    indexes = [index for index, packet in enumerate(script.packets) if packet.from_server == from_server]
    verdicts = Counter(VERDICTS[playback.verdicts[index]] for index in indexes)
    return {
        "sent": len(indexes),
        **{verdict: verdicts[verdict] for verdict in VERDICTS},
        "bytes_sent": sum(len(script.packets[index].data) for index in indexes),
        "bytes_passed": sum(playback.sizes[index] for index in indexes),
    }


def frame_verdicts(script: Script, playback: Playback) -> Iterator[dict[str, Any]]:
    """One for each frame that was sent, in the capture's order. A fragment shares its datagram's."""
    verdicts = {
        packet.frame: verdict for packet, verdict in zip(script.packets, playback.verdicts, strict=True)
    }
    verdicts |= {frame: verdicts[leader] for frame, leader in script.leaders.items() if leader in verdicts}
    return ({"frame": frame, "verdict": VERDICTS[verdicts[frame]]} for frame in sorted(verdicts))


def render(summary: dict[str, Any]) -> Iterator[str]:
    mapped = summary["mapped"]
    yield (
        f"Sent {summary['sent']:,} packets from {summary['frames']:,} frames."
        f" Servers: {mapped['servers']:,}. Clients: {mapped['clients']:,}. Prefixes: {mapped['prefixes']:,}."
    )
    for why, count in summary["left_out"].items():
        yield f"Left out {count:,}: {why}."
    headings = ("Direction", "Sent", "Accepted", "Slipped", "Dropped", "Bytes sent", "Bytes passed")
    yield ""
    yield from columns(headings, [(name.replace("_", " "), *summary[name].values()) for name in DIRECTIONS])
    if summary["reasons"]:
        yield ""
        yield from columns(("Reason", "Packets"), list(summary["reasons"].items()))
