import re

import pytest

from inline.errors import BadInputError
from inline.importer import banjax_yaml
from inline.importer.convert import convert
from inline.rules.load import parse_rules
from tests.shared import shared_path

DENYING_RULE = "regexes_with_rates: [{regex: x, decision: nginx_block}]"
PASSWORD = "password_protected_paths: {a.test: [admin]}"


def converted(*lines):
    conversion = convert("\n".join(lines), "banjax.yaml")
    return parse_rules(conversion.rules), "\n".join(conversion.warnings)


def test_the_sample_in_banjaxs_first_readme_converts():
    (readme,) = shared_path("seeds").glob("003_*")
    rules, warnings = converted(
        re.search(r"(?ms)^config_version.*?^server_log_file.*?$", readme.read_text())[0]
    )
    assert [str(each) for each in rules.decisions.deny + rules.decisions.site[0].deny] == [
        "30.40.50.60/32"
    ] * 2
    assert rules.decisions.block == ()
    assert [
        (rule.name, rule.hits_per_interval, rule.decision.value) for _, rule in rules.http.every_rule()
    ] == [
        ("UNNAMED RULE", 10, "deny"),
        ("instant block", 0, "deny"),
        ("instant challenge", 0, "challenge"),
    ]
    (site,) = rules.http.site
    assert (site.protected_paths, site.password_hash) == (("/wp-admin",), None)
    assert "password_hashes.example.com: not carried over" in warnings
    assert "closed to everyone" in warnings


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        (
            "regexes_with_rates: [{regex: '(?<=a)b', decision: challenge}]",
            "regexes_with_rates[1]: not carried over: regex",
        ),
        ("regexes_with_rates: [{regex: a, decision: ban}]", "the decision must be one of"),
        (
            "regexes_with_rates: [{regex: a, decision: block, hits_per_interval: many}]",
            '"many" is not a number',
        ),
        ("global_decision_lists: {allow: [nonsense]}", '"nonsense" is not carried over'),
        ("global_decision_lists: [192.0.2.1]", "it must be a mapping"),
        ("password_hash_roaming: {a.b.test: b.test}", "b.test has no hash"),
        ("sitewide_sha_inv_list: {'http://a.test/': block}", "leave out the scheme"),
        ("sha_inv_cookie_ttl_seconds: 0", "cannot be 0"),
        ("sha_inv_challenge_html: page.html", "holds Banjax's solver"),
        ("iptable_ban_seconds: 5", "did you mean iptables_ban_seconds?"),
        ("disable_kafka: true\nkafka_brokers: [a]\nkafka_report_topic: r", "Kafka is off"),
    ],
)
def test_a_setting_that_cannot_be_carried_is_left_out_with_a_warning(line, warning):
    rules, warnings = converted("server_log_file: log", line)
    assert rules == parse_rules("http.access_log = 'log'")
    assert warning in warnings


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        (PASSWORD, "global_decision_lists: {nginx_block: [192.0.2.1]}", "no longer get in by the password"),
        (
            PASSWORD,
            "per_site_decision_lists: {a.test: {block: [192.0.2.1]}}",
            "no longer get in by the password",
        ),
        ("global_user_agent_decision_lists: {allow: [Good]}", DENYING_RULE, "no longer lets in"),
        ("per_site_user_agent_decision_lists: {a.test: {allow: [Good]}}", DENYING_RULE, "no longer lets in"),
        (
            "global_decision_lists: {challenge: [192.0.2.1]}",
            "kafka_brokers: [a]",
            "now denied, not challenged",
        ),
        (
            "per_site_decision_lists: {a.test: {allow: [192.0.2.1]}}",
            "global_decision_lists: {iptables_block: [192.0.2.0/24]}",
            "will not reach this site",
        ),
    ],
)
def test_the_new_precedence_is_pointed_out_only_where_it_matters(first, second, warning):
    assert warning in converted(first, second)[1]
    assert warning not in converted(first)[1] + converted(second)[1]


def test_false_means_false():
    rules, warnings = converted("sites_to_disable_baskerville: {a.test: false, b.test: yes}")
    assert [site.ignore_baskerville for site in rules.http.site] == [False, True]
    assert "a.test: Banjax takes false for true" in warnings


def test_a_gateway_that_wrote_nothing_to_kafka_still_writes_nothing():
    kafka = converted("kafka_brokers: [a]", "disable_kafka_writer: true")[0].kafka
    assert (kafka.command_topic, kafka.report_topic, kafka.decision_topic) == ("banjax_command_topic", "", "")


def test_text_stays_text_and_secrets_stay_out_of_warnings():
    name = r'"a\"\n[dns]\n\e\\"'
    rules, warnings = converted(
        f"regexes_with_rates: [{{rule: {name}, regex: a, decision: block}}]",
        "password_hashes: {a.test: hunter2}",
        f"{name}: 1",
    )
    assert (rules.http.rule[0].name, rules.dns) == ('a"\n[dns]\n\x1b\\', None)
    assert "hunter2" not in warnings
    assert "\x1b" not in warnings


def test_aliases_cannot_multiply_without_end(monkeypatch):
    monkeypatch.setattr(banjax_yaml, "MAX_VALUES", 10_000)
    layers = [f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9}]" for n in range(1, 12)]
    with pytest.raises(BadInputError, match="holds over 10,000 values"):
        converted("config_version: &k0 x", *layers)


@pytest.mark.parametrize(("aliases", "cause"), [(2000, "16,000,000 characters"), (11_000, "10,000 aliases")])
def test_aliases_of_text_are_capped_too(aliases, cause):
    text = f"config_version: &a {'x' * (10_000 if aliases < 10_000 else 1)}\nx: [{'*a, ' * aliases}]"
    with pytest.raises(BadInputError, match=cause):
        convert(text, "banjax.yaml")


@pytest.mark.parametrize("paths", ["{a.test: [admin, 'edit?x=1']}", "{'https://a.test': [admin]}", "[admin]"])
def test_no_rules_are_made_that_would_leave_a_protected_page_open(paths):
    with pytest.raises(BadInputError, match="or the page would be open"):
        convert(f"password_protected_paths: {paths}", "file")


@pytest.mark.parametrize(
    "text",
    [
        "hmac_secret: *c0ffee",
        "hmac_secret: 'c0ffee",
        "hmac_secret: [c0ffee]",
        "hmac_secret: a\nhmac_secret: c0ffee",
        "session_cookie_hmac_secret: c0ffee",
        "password_hashes: {a.test: c0ffee}",
        "password_hashes: c0ffee",
        "kafka_brokers: ['edge:c0ffee@a.test:9092']\nkafka_ssl_key_password: c0ffee",
    ],
)
def test_no_warning_or_error_shows_a_secret(text):
    try:
        said = convert(text, "file").warnings
    except BadInputError as error:
        said = [str(error)]
    assert said and "c0ffee" not in " ".join(said)
