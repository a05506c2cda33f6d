"""A simulated kernel: the chains' part, played in Python, with a worker's own engine behind it.

`kernel.firewall` plans the same for a gateway, so the two change together. A drill gives both the same
leases and packets, and compares what passes.
"""
