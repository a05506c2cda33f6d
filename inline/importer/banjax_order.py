"""Warns where Inline's order of precedence gives some request another answer than Banjax's did."""

from inline.decisions.prefix import Prefix, PrefixSet
from inline.importer.draft import Draft
from inline.rules import Rules
from inline.rules.decisions import DecisionRules, SiteLists
from inline.rules.http import Site


def warn_of_order(draft: Draft) -> None:
    rules = Rules.model_validate({name: table for name, table in draft.tables.items() if table})
    http, lists = rules.http, rules.decisions
    assert http
    by_host = {site.names[0]: site for site in lists.site}
    at_run_time = bool(rules.kafka) or any(
        rule.decision.value in ("deny", "block") for _, rule in http.every_rule()
    )
    for site in http.site:
        _warn_of_site(draft, site, _denies(lists) or at_run_time, by_host.get(site.names[0]))
    if at_run_time and (http.user_agents.allow or http.user_agents.challenge):
        draft.warn("global_user_agent_decision_lists", "no longer lets in an address denied at run time")
    scopes: list[tuple[str, DecisionRules | SiteLists]] = [
        ("global_decision_lists", lists),
        *_site_lists(lists),
    ]
    for where, table in scopes:
        if at_run_time and table.challenge:
            draft.warn(f"{where}.challenge", "an address denied at run time is now denied, not challenged")
    if lists.block:
        _warn_of_blocks(draft, lists)


def _warn_of_site(draft: Draft, site: Site, denied_everywhere: bool, own: SiteLists | None) -> None:
    host = site.names[0]
    if site.protected_paths and (denied_everywhere or (own and _denies(own))):
        draft.warn(
            f"password_protected_paths.{host}",
            "a denied address can no longer get in by the password, or by a path exception",
        )
    if denied_everywhere and (site.user_agents.allow or site.user_agents.challenge):
        draft.warn(f"per_site_user_agent_decision_lists.{host}", "no longer lets in a denied address")


def _warn_of_blocks(draft: Draft, lists: DecisionRules) -> None:
    draft.warn(
        "global_decision_lists.iptables_block",
        "is now dropped in the kernel, on every port; Banjax only answered 403, as decisions.deny does",
    )
    allowed = PrefixSet(map(Prefix.of, lists.allow))
    blocked = PrefixSet(map(Prefix.of, lists.block))
    for where, site in _site_lists(lists):
        for address in map(Prefix.of, (*site.allow, *site.challenge)):
            if blocked.overlaps(address) and not allowed.covers(address):
                draft.warn(where, f"{address} will not reach this site, since the global block comes first")


def _site_lists(lists: DecisionRules) -> list[tuple[str, SiteLists]]:
    return [(f"per_site_decision_lists.{site.names[0]}", site) for site in lists.site]


def _denies(lists: DecisionRules | SiteLists) -> bool:
    return bool(lists.deny or lists.block)
