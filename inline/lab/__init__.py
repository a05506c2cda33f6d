"""Sealed network namespaces, and the traffic that is sent through them.

`network`, `host` and `gateway` build the lab, at the addresses in `plan`. `stamp` and `traffic` make packets,
and `link` sends them. `script` gives a capture the lab's addresses, and `player` sends that on schedule.
"""
