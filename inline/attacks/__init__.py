"""Attacks as a whole: one record for each, its history on disk, its page, and who is told of it."""
