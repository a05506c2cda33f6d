"""Judging captures on their own clock. Nothing here needs root or sends a packet.

`run.replay` is the way in. It takes datagrams from `inline.capture`, has `judge` put each through the
engine, and returns a `summary`, which `render` prints as text and `report` as a page.
"""
