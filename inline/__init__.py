"""Inline shields the DNS and TCP servers behind a Linux gateway from floods.

The interface is the `inline` command, its rule keys, JSON and metrics. The only public Python names are
`__version__` and those of `inline.lab` that docs/lab.md offers; everything else is private.
"""

__version__ = "0.3.0"
__all__ = ["__version__"]
