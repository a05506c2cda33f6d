"""Is anyone worse off with Inline? Each scenario runs on a bare gateway and then behind Inline."""
