"""Packet captures: from the bytes of a file to whole IP datagrams in time order, and back."""
