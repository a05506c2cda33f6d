"""Packet captures: from the bytes of a file to whole IP datagrams in time order, and back.

source > formats > merge  > order > decap, dedup, fragments
bytes    frames    files    time    IP datagrams

`pipeline` joins those stages, and `writer` goes the other way.
"""
