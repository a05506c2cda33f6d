"""The metrics of decisions and of Kafka."""

from inline.metrics import counter, gauge

IN_FORCE = gauge("inline_decisions", "Run-time decisions in force.", "type")
REFUSED = counter(
    "inline_decisions_refused_total",
    "Decisions from traffic or other gateways that were not taken.",
    "reason",
)
UNSAVED = gauge("inline_decisions_unsaved", "Changes that are in force, but not yet in the store.")
STORE_UP = gauge("inline_decision_store_up", "Whether the last use of the store worked.")
STORE_REPAIRS = counter("inline_decision_store_repairs_total", "Damaged stores that were set aside.")
SET_REPAIRS = counter("inline_decision_set_repairs_total", "Times that another tool emptied the ipsets.")
FAILURES = counter(
    "inline_decision_failures_total", "Failed attempts to use the store or to fill the ipsets.", "part"
)
KAFKA_UP = gauge("inline_kafka_up", "Whether a broker answers.")
KAFKA_UNSENT = gauge("inline_kafka_unsent_decisions", "Changes that the broker has not yet confirmed.")
KAFKA_MESSAGES = counter("inline_kafka_messages_total", "Messages read and written.", "kind", "outcome")

KAFKA_OUTCOMES = {
    "command": ("received", "ignored", "invalid"),
    "decision": ("received", "invalid", "sent", "failed"),
    "report": ("sent", "failed"),
}
