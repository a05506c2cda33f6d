"""Where each of Banjax's keys goes."""

from typing import Literal, NamedTuple

from inline.rules.http import ChallengeRules, HttpRules, LoginRules, SessionRules
from inline.rules.section import Section


class NewKey(NamedTuple):
    key: str
    form: Literal["text", "whole", "interval", "flag", "list"] = "text"


HTTP: dict[str, tuple[type[Section], dict[str, NewKey]]] = {
    "": (
        HttpRules,
        {
            "config_version": NewKey("config_version"),
            "server_log_file": NewKey("access_log"),
            "banning_log_file": NewKey("ban_log"),
            "banning_log_file_temp": NewKey("ban_log_temp"),
            "hmac_secret": NewKey("secret"),
            "expiring_decision_ttl_seconds": NewKey("decision_duration", "whole"),
            "iptables_ban_seconds": NewKey("block_duration", "whole"),
        },
    ),
    "challenge": (
        ChallengeRules,
        {
            "sha_inv_expected_zero_bits": NewKey("difficulty", "whole"),
            "sha_inv_cookie_ttl_seconds": NewKey("lifetime", "whole"),
            "too_many_failed_challenges_threshold": NewKey("max_failures", "whole"),
            "too_many_failed_challenges_interval_seconds": NewKey("failure_interval", "interval"),
        },
    ),
    "login": (LoginRules, {"password_cookie_ttl_seconds": NewKey("lifetime", "whole")}),
    "session": (SessionRules, {"session_cookie_ttl_seconds": NewKey("lifetime", "whole")}),
}
# Keys that map each host to a value.
HTTP_SITE = {
    "sitewide_sha_inv_list": NewKey("challenge"),
    "sha_inv_path_exceptions": NewKey("challenge_exceptions", "list"),
    "password_protected_paths": NewKey("protected_paths", "list"),
    "password_protected_path_exceptions": NewKey("protected_path_exceptions", "list"),
    "password_hashes": NewKey("password_hash"),
    "password_hash_roaming": NewKey("password_from"),
    "password_persite_cookie_ttl_seconds": NewKey("login_lifetime", "whole"),
    "use_user_agent_in_cookie": NewKey("bind_to_user_agent", "flag"),
    "sites_to_disable_baskerville": NewKey("ignore_baskerville", "flag"),
    "disable_logging": NewKey("disable_logging", "flag"),
}
TRUE_IF_PRESENT = ("use_user_agent_in_cookie", "sites_to_disable_baskerville")
KAFKA = {
    "kafka_command_topic": NewKey("command_topic"),
    "kafka_report_topic": NewKey("report_topic"),
    "expiring_decision_ttl_seconds": NewKey("challenge_ttl", "whole"),
    "block_ip_ttl_seconds": NewKey("block_ip_ttl", "whole"),
    "block_session_ttl_seconds": NewKey("block_session_ttl", "whole"),
}
KAFKA_TLS = {
    "kafka_ssl_ca": NewKey("tls_ca"),
    "kafka_ssl_cert": NewKey("tls_cert"),
    "kafka_ssl_key": NewKey("tls_key"),
    "kafka_ssl_key_password": NewKey("tls_key_password"),
}
KAFKA_SITE = {
    "sites_to_block_ip_ttl_seconds": NewKey("block_ip_ttl", "whole"),
    "sites_to_block_session_ttl_seconds": NewKey("block_session_ttl", "whole"),
}
RULE_KEYS = ("rule", "name", "regex", "interval", "hits_per_interval", "decision", "hosts_to_skip")
SITE_RULES = ("per_site_regexes_with_rates", "per_site_rate_limited_regexes")  # today's, and the first name

# Plain "block" is only in Banjax's first README, which does not say which of the two it is.
DECISIONS = {
    "allow": "allow",
    "challenge": "challenge",
    "block": "deny",
    "nginx_block": "deny",
    "iptables_block": "block",
}
BOOLEANS = dict.fromkeys(("true", "yes", "on", "y"), True) | dict.fromkeys(("false", "no", "off", "n"), False)

OWN_SOLVER = "Banjax's page holds Banjax's solver; to style Inline's, see `page` under [http.{}]"
NOT_CARRIED = {
    "iptables_unbanner_seconds": "the kernel ends each block by itself",
    "session_cookie_hmac_secret": "http.secret signs sessions too",
    "sha_inv_challenge_html": OWN_SOLVER.format("challenge"),
    "password_protected_path_html": OWN_SOLVER.format("login"),
    "gin_log_file": "nginx's own log has every request",
    "metrics_log_file": "Prometheus reads Inline's metrics; see [metrics]",
    "kafka_security_protocol": "Banjax ignores it too, and uses TLS when it has a certificate",
    **dict.fromkeys(("debug", "profile", "standalone_testing"), "Inline has no such mode"),
    **dict.fromkeys(
        (
            *("kafka_min_bytes", "kafka_max_bytes", "kafka_max_wait_ms"),
            *("kafka_dialer_timeout_seconds", "kafka_dialer_keep_alive_seconds"),
        ),
        "Inline tunes its Kafka client itself",
    ),
}
KNOWN = sorted(
    {
        *(name for _, targets in HTTP.values() for name in targets),
        *(*HTTP_SITE, *KAFKA, *KAFKA_TLS, *KAFKA_SITE, *SITE_RULES, *NOT_CARRIED),
        *("global_decision_lists", "per_site_decision_lists", "regexes_with_rates"),
        *("global_user_agent_decision_lists", "per_site_user_agent_decision_lists"),
        *("session_cookie_not_verify", "kafka_brokers", "disable_kafka", "disable_kafka_writer"),
        *("dnet", "dnet_to_partition"),
    }
)
