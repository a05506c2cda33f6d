"""Lists that keep themselves fresh: `[[decisions.feed]]`."""
