"""The gate that nginx asks about each request: challenges, logins and denials."""
