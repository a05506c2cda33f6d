"""The metrics of decisions, feeds and Kafka."""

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
FEED_UP = gauge(
    "inline_feed_up", "0 while a feed keeps its old list, because the last download was bad.", "feed"
)
FEED_FAILURES = counter("inline_feed_failures_total", "Downloads that failed or were not believed.", "feed")
FEED_ENTRIES = gauge(
    "inline_feed_entries", "Addresses and networks taken from the last good download.", "feed"
)
FEED_REFRESHED = gauge("inline_feed_refreshed_timestamp_seconds", "When the last good download was.", "feed")
KAFKA_UP = gauge("inline_kafka_up", "Whether a broker answers, and every topic can be used.")
KAFKA_TOPIC_UP = gauge("inline_kafka_topic_up", "0 while a topic is missing or forbidden.", "topic")
KAFKA_UNSENT = gauge("inline_kafka_unsent_decisions", "Changes that the broker has not yet confirmed.")
KAFKA_MESSAGES = counter("inline_kafka_messages_total", "Messages read and written.", "kind", "outcome")

KAFKA_OUTCOMES = {
    "command": ("received", "ignored", "invalid"),
    "decision": ("received", "invalid", "sent", "failed"),
    "report": ("sent", "failed"),
}
