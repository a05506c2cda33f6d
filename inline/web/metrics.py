"""The web layer's metrics."""

from inline.metrics import counter, gauge

UP = gauge("inline_web_up", "Whether the web process is serving.")
RESTARTS = counter("inline_web_restarts_total", "Times that the web process died or hung.")
REQUESTS = counter("inline_web_requests_total", "The gate's answers, by `X-Banjax-Decision`.", "reason")
CHALLENGED_SITES = gauge(
    "inline_web_challenged_sites", "Sites challenged for a flood or by `inline challenge`."
)
LOG_LINES = counter(
    "inline_web_log_lines_total",
    "Lines of the access log: read, junk, or refused as forged syslog.",
    "result",
)
LOG_BACKLOG = gauge("inline_web_log_backlog_bytes", "Bytes of the access log that are not yet read.")
LOG_UP = gauge("inline_web_log_up", "Whether every access log can be read.")
RULE_MATCHES = counter("inline_web_rule_matches_total", "Matches of log rules, whether or not they fired.")
OFFENCES = counter(
    "inline_web_offences_total", "Decisions earned; under report-only, they are not made.", "origin", "type"
)
LOST = counter(
    "inline_web_lost_total", "Offences, reports, ban log lines and syslog lines that were let go.", "what"
)
