"""The drills: tests through the real kernel. The modules one folder up are their helpers."""
