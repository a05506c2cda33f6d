"""Floods at a protected host: seeing them in a sample, naming them, and choosing filters."""
