"""The XDP program, and what loads it and fills its maps."""
