"""Checks that need a real init and a stock kernel. `scripts/vm` runs each file in a boot of its own."""
