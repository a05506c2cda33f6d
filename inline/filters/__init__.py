"""Filters on a live gateway: the operator's store of manual ones, and the daemon's list of all in force."""
