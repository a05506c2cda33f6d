"""Banjax's configuration, in today's spellings and in those of its first README."""

import difflib
from collections.abc import Iterator
from typing import Any

from inline.errors import BadInputError
from inline.importer import banjax_keys as keys
from inline.importer.banjax_keys import NewKey
from inline.importer.banjax_order import warn_of_order
from inline.importer.banjax_yaml import read_yaml
from inline.importer.draft import Draft, Table, fault_of, number_in
from inline.rules.decisions import DecisionRules
from inline.rules.http import LogRule, Site, UserAgents
from inline.rules.kafka import KafkaRules, KafkaSite
from inline.rules.section import Section

Sites = dict[str, Table]


def convert(text: str, draft: Draft) -> None:
    converter = _Converter(read_yaml(text, draft.warn), draft)
    draft.tables = {"decisions": converter.decisions(), "http": converter.http(), "kafka": converter.kafka()}
    for warning in draft.warnings:
        if warning.startswith("password_protected_paths") and "not carried over" in warning:
            raise BadInputError(f"{warning}; mend that, or the page would be open")
    converter.warn_of_the_rest()
    warn_of_order(draft)


class _Converter:
    def __init__(self, config: Table, draft: Draft) -> None:
        self._config = {name: value for name, value in config.items() if value not in (None, "", [], {})}
        self._draft = draft

    def decisions(self) -> Table:
        table: Table = {}
        sites: Sites = {}
        self._lists(table, DecisionRules, self._config.get("global_decision_lists"), "global_decision_lists")
        for site, lists, where in self._by_host("per_site_decision_lists", sites):
            self._lists(site, DecisionRules, lists, where)
        return table | {"site": _filled(sites)}

    def http(self) -> Table:
        http: Table = {}
        for name, (section, targets) in keys.HTTP.items():
            self._carry_all(http.setdefault(name, {}) if name else http, section, targets)
        if (unverified := self._flag("session_cookie_not_verify")) is not None:
            http["session"]["verify"] = not unverified
        if http["challenge"].get("max_failures") == 0:
            self._draft.warn("too_many_failed_challenges_threshold", "0 now means that failures never block")
        name = "global_user_agent_decision_lists"
        self._lists(http.setdefault("user_agents", {}), UserAgents, self._config.get(name), name)
        http["rule"] = self._rules(self._config.get("regexes_with_rates"), "regexes_with_rates")
        return http | {"site": self._http_sites()}

    def kafka(self) -> Table:
        if "kafka_brokers" not in self._config or self._flag("disable_kafka"):
            unused = [
                name for name in (*keys.KAFKA, *keys.KAFKA_TLS, *keys.KAFKA_SITE) if name in self._config
            ]
            for name in (name for name in unused if name not in keys.HTTP[""][1]):
                self._draft.warn(name, "not carried over: Kafka is off")
            return {}
        kafka: Table = {}
        self._carry(
            kafka, KafkaRules, NewKey("brokers", "list"), self._config["kafka_brokers"], "kafka_brokers"
        )
        if not kafka.get("brokers"):
            return {}
        self._carry_all(kafka, KafkaRules, keys.KAFKA)
        self._kafka_topics(kafka)
        self._kafka_tls(kafka)
        sites: Sites = {}
        for name, target in keys.KAFKA_SITE.items():
            for site, value, where in self._by_host(name, sites):
                self._carry(site, KafkaSite, target, value, where)
        return kafka | {"site": _filled(sites)}

    def warn_of_the_rest(self) -> None:
        for name, value in self._config.items():
            if name in keys.NOT_CARRIED and keys.BOOLEANS.get(str(value).lower(), True):
                self._draft.warn(name, f"not carried over: {keys.NOT_CARRIED[name]}")
            elif name not in keys.KNOWN:
                nearest = difflib.get_close_matches(name[:100], keys.KNOWN, n=1, cutoff=0.8)
                hint = f"; did you mean {nearest[0]}?" if nearest else ""
                self._draft.warn(name, f"not carried over: Banjax has no such key{hint}")

    def _http_sites(self) -> list[Table]:
        sites: Sites = {}
        for name, target in keys.HTTP_SITE.items():
            for site, value, where in self._by_host(name, sites):
                if target.key.startswith("protected"):
                    # Banjax trims the slashes, so that wp-admin/ protects /wp-admin as well.
                    paths = self._sequence(value, where)
                    value = ["/" + path.strip("/") if isinstance(path, str) else path for path in paths]
                self._carry(site, Site, target, value, where)
                if name in keys.TRUE_IF_PRESENT and site.get(target.key) is False:
                    self._draft.warn(where, "Banjax takes false for true here; Inline takes it as written")
        for site, lists, where in self._by_host("per_site_user_agent_decision_lists", sites):
            self._lists(site.setdefault("user_agents", {}), UserAgents, lists, where)
        for name in keys.SITE_RULES:
            for site, rules, where in self._by_host(name, sites):
                site.setdefault("rule", []).extend(self._rules(rules, where))
        for host, site in sites.items():
            parent = site.get("password_from") and _one_spelling(site["password_from"])
            if parent and ("*" in parent or "password_hash" not in sites.get(parent, {})):
                self._draft.warn(f"password_hash_roaming.{host}", f"not carried over: {parent} has no hash")
                del site["password_from"]
        return _filled(sites)

    def _kafka_topics(self, kafka: Table) -> None:
        if partitions := self._mapping(self._config.get("dnet_to_partition"), "dnet_to_partition"):
            chosen = partitions.get(str(self._config.get("dnet")), 0)
            self._draft.put_whole(kafka, KafkaRules, "command_partition", chosen, "dnet_to_partition")
        if self._flag("disable_kafka_writer"):
            kafka |= {"report_topic": "", "decision_topic": ""}
        taken = set()
        for key in ("command_topic", "report_topic", "decision_topic"):
            topic = kafka.get(key, KafkaRules.model_fields[key].default)
            if topic and topic in taken:
                self._draft.warn(f"kafka.{key}", f"is off, because {topic} already has another use")
                kafka[key] = ""
            taken.add(topic)
        if shared := kafka.setdefault("decision_topic", KafkaRules.model_fields["decision_topic"].default):
            self._draft.warn(
                "kafka_brokers",
                f'gateways will also share decisions on {shared}; decision_topic = "" stops it',
            )

    def _kafka_tls(self, kafka: Table) -> None:
        tls: Table = {}
        self._carry_all(tls, KafkaRules, keys.KAFKA_TLS)
        if "tls_cert" in tls and "tls_key" in tls:
            kafka |= tls
            self._draft.warn(
                "kafka_ssl_cert", "Inline verifies the brokers' certificates and names; Banjax did not"
            )
            return
        for name in (name for name, target in keys.KAFKA_TLS.items() if target.key in tls):
            self._draft.warn(
                name, "not carried over: Banjax uses TLS only with both a certificate and its key"
            )
        if "tls_cert" in tls:
            kafka["tls"] = True

    def _lists(self, table: Table, section: type[Section], lists: Any, where: str) -> None:
        for name, members in self._mapping(lists, where).items():
            if key := self._decision(name, f"{where}.{name}"):
                key = key if key in section.model_fields else "deny"
                self._carry(table, section, NewKey(key, "list"), members, f"{where}.{name}")

    def _rules(self, written: Any, where: str) -> list[Table]:
        rules = (
            self._rule(each, f"{where}[{at}]") for at, each in enumerate(self._sequence(written, where), 1)
        )
        return [rule for rule in rules if rule]

    def _rule(self, written: Any, where: str) -> Table | None:
        fields = {name: value for name, value in self._mapping(written, where).items() if value is not None}
        for name in (name for name in fields if name not in keys.RULE_KEYS):
            self._draft.warn(f"{where}.{name}", "not carried over: a rule has no such key")
        rule: Table = {}
        if title := fields.get("rule") or fields.get("name"):
            self._draft.put(rule, LogRule, "name", title, where)
        regex = ".*" if fields.get("regex") == "" else fields.get("regex")
        decision = self._decision(fields.get("decision"), where)
        if not decision or not self._draft.put(rule, LogRule, "regex", regex, where):
            return None
        self._carry(
            rule, LogRule, NewKey("hits_per_interval", "whole"), fields.get("hits_per_interval", 0), where
        )
        if "hits_per_interval" not in rule:
            return None  # the default would fire on the first request
        if "interval" in fields:
            self._carry(rule, LogRule, NewKey("interval", "interval"), fields["interval"], where)
        skipped = fields.get("hosts_to_skip")
        if isinstance(skipped, dict):
            skipped = [host for host, flag in skipped.items() if keys.BOOLEANS.get(str(flag).lower())]
        rule["decision"] = decision
        self._carry(rule, LogRule, NewKey("hosts_to_skip", "list"), skipped, f"{where}.hosts_to_skip")
        return rule

    def _decision(self, name: Any, where: str) -> str | None:
        if not (decision := keys.DECISIONS.get(str(name).lower())):
            self._draft.warn(
                where, f"not carried over: the decision must be one of {', '.join(keys.DECISIONS)}"
            )
        return decision

    def _carry_all(self, table: Table, section: type[Section], targets: dict[str, NewKey]) -> None:
        for name, target in targets.items():
            if name in self._config:
                self._carry(table, section, target, self._config[name], name)

    def _carry(self, table: Table, section: type[Section], target: NewKey, value: Any, where: str) -> None:
        if target.form == "list":
            self._draft.extend(table, section, target.key, self._sequence(value, where), where)
        elif target.form == "whole":
            self._draft.put_whole(table, section, target.key, value, where)
        else:
            if target.form == "flag":
                value = keys.BOOLEANS.get(str(value).lower(), value)
            elif target.form == "interval" and (number := number_in(value)):
                value = int(number) if number.is_integer() else number
            self._draft.put(table, section, target.key, value, where)

    def _by_host(self, name: str, sites: Sites) -> Iterator[tuple[Table, Any, str]]:
        for written, value in self._mapping(self._config.get(name), name).items():
            where = f"{name}.{written}"
            if fault := fault_of(Site, "names", [written]):
                self._draft.warn(where, f"not carried over: it {fault}")
                continue
            host = _one_spelling(written)
            if "*" in host:
                self._draft.warn(where, "matched no host in Banjax, but is a wildcard in Inline")
            elif written.rpartition(":")[2].isdecimal() and not host.endswith(f"{written[-1]}]"):
                self._draft.warn(written, f"now means {host} on every port")
            yield sites.setdefault(host, {"names": [host]}), value, where

    def _flag(self, name: str) -> bool | None:
        flag = keys.BOOLEANS.get(str(self._config.get(name)).lower())
        if flag is None and name in self._config:
            self._draft.warn(name, "not carried over: it must be true or false")
        return flag

    def _mapping(self, value: Any, where: str) -> Table:
        if value is not None and not isinstance(value, dict):
            self._draft.warn(where, "not carried over: it must be a mapping of `key: value` lines")
        return value if isinstance(value, dict) else {}

    def _sequence(self, value: Any, where: str) -> list[Any]:
        if isinstance(value, dict):
            self._draft.warn(where, "not carried over: it must be a list of `- value` lines")
        return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def _one_spelling(host: str) -> str:
    return Site.model_validate({"names": [host]}).names[0]


def _filled(sites: Sites) -> list[Table]:
    return [site for site in sites.values() if len(site) > 1]
