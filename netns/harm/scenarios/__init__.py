"""Every module here is imported, and declares its scenarios with `scenario`."""
