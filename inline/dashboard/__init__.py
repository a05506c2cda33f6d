"""The live page: `service` keeps its port and answers requests, and `page` says what it shows."""
