"""TOML to typed, frozen settings. Each key is declared once, with its default and its meaning."""

from inline.rules.load import find_rules, load_rules, parse_rules, read_rules_text
from inline.rules.root import Rules

__all__ = ["Rules", "find_rules", "load_rules", "parse_rules", "read_rules_text"]
