import pytest

from inline.decisions.index import DecisionIndex
from inline.decisions.prefix import Prefix
from inline.errors import BadInputError
from inline.rules.load import parse_rules
from tests.decisions.builders import NOW, automatic, manual

ME, NET, SITE = "203.0.113.7", "203.0.113.0/24", "example.org"


def lists(site=None, **networks):
    def lines(table):
        return "".join(f'{kind} = ["{network}"]\n' for kind, network in table.items())

    return f"[decisions]\n{lines(networks)}[[decisions.site]]\nnames = ['{SITE}']\n{lines(site or {})}"


def ruling(rules, *decisions, site=SITE, session="abc", now=NOW, **options):
    index = DecisionIndex(parse_rules(rules))
    for decision in decisions:
        index.add(decision)
    found = index.ruling(Prefix.parse(ME), site, session, now, **options)
    return found and f"{found.source} {found.type}"


PRECEDENCE = {
    "nothing": (lists(), [], None),
    "site before global": (lists({"allow": NET}, deny=ME), [], "site allow"),
    "site denial before global allow": (lists({"deny": NET}, allow=ME), [], "site deny"),
    "site challenge before global denial": (lists({"challenge": ME}, deny=ME), [], "site challenge"),
    "exact address before network": (lists(allow=NET, deny=ME), [], "global deny"),
    "mildest network, not longest": (lists(challenge="203.0.0.0/8", block=NET), [], "global challenge"),
    "listed twice, allow wins": (lists(allow=ME, block=ME), [], "global allow"),
    "static allow lifts a block": (lists(allow=NET), [manual("block", ME)], "global allow"),
    "site allow lifts a denial": (lists({"allow": ME}), [automatic("deny", ME)], "site allow"),
    "run-time denial before static challenge": (
        lists(challenge=ME),
        [automatic("deny", NET)],
        "runtime deny",
    ),
    "and before a site's": (lists({"challenge": ME}), [automatic("block", ME)], "runtime block"),
    "unless allowed": (lists({"challenge": ME}, allow=ME), [automatic("deny", ME)], "site challenge"),
    "static challenge before run-time one": (
        lists(challenge=ME),
        [automatic("challenge", ME)],
        "global challenge",
    ),
    "harshest at run time": (lists(), [automatic("challenge", ME), manual("deny", NET)], "runtime deny"),
    "operator's allow lifts a block": (lists(), [manual("block", ME), manual("allow", NET)], "runtime allow"),
    "and a static one": (lists(block=ME), [manual("allow", ME)], "runtime allow"),
    "but not a site's denial": (lists({"deny": ME}), [manual("allow", ME)], "site deny"),
    "unless it names the site": (lists({"deny": ME}), [manual("allow", ME, site=SITE)], "runtime allow"),
    "earned allow lifts nothing": (lists(), [automatic("allow", ME), manual("deny", ME)], "runtime deny"),
    "nor a static challenge": (lists(challenge=ME), [automatic("allow", ME)], "global challenge"),
    "another site's decision": (lists(), [manual("deny", ME, site="other.example")], None),
    "this site's decision": (lists(), [manual("deny", ME, site="Example.ORG.:8080")], "runtime deny"),
    "a session": (lists(), [automatic("deny", None, session="abc")], "runtime deny"),
    "another session": (lists(), [automatic("deny", None, session="xyz")], None),
    "mild session hides no denial": (
        lists(),
        [automatic("challenge", None, session="abc"), automatic("deny", ME)],
        "runtime deny",
    ),
    "other family": (lists(), [manual("block", "::/0")], None),
}


@pytest.mark.parametrize(("rules", "decisions", "expected"), PRECEDENCE.values(), ids=PRECEDENCE)
def test_precedence(rules, decisions, expected):
    assert ruling(rules, *decisions) == ruling(rules, *reversed(decisions)) == expected


def test_the_milder_decision_shows_again_when_the_harsher_ends():
    decisions = manual("block", ME, 10), manual("challenge", ME, 20)
    seen = [ruling("", *decisions, now=NOW + later) for later in (9.9, 10, 20)]
    assert seen == ["runtime block", "runtime challenge", None]


def test_a_site_can_disregard_baskerville_and_nothing_else():
    decisions = automatic("deny", ME, origin="baskerville"), automatic("challenge", ME)
    assert ruling("", *decisions) == "runtime deny"
    assert ruling("", *decisions, heeds=lambda each: each.origin != "baskerville") == "runtime challenge"


def test_an_exact_site_wins_and_then_the_longest_wildcard():
    kinds = {
        "*": "block",
        "*.example.org": "deny",
        "*.a.example.org": "challenge",
        "b.a.example.org": "allow",
    }
    rules = "".join(
        f'[[decisions.site]]\nnames = ["{name}"]\n{kind} = ["{ME}"]\n' for name, kind in kinds.items()
    )
    hosts = ("example.org", "a.example.org", "c.a.example.org", "b.a.example.org")
    assert [ruling(rules, site=host) for host in hosts] == [f"site {kind}" for kind in kinds.values()]


def test_removal_goes_by_key_and_leaves_the_rest():
    index = DecisionIndex(parse_rules(""))
    for decision in (manual("block", NET), automatic("block", NET), manual("block", NET, 500)):
        index.add(decision)
    assert len(index) == 2
    assert index.remove(manual("block", NET, 1)).expires == NOW + 500
    assert index.about(Prefix.parse(ME), NOW) == [automatic("block", NET)]


def test_the_rules_point_out_contradictions():
    assert parse_rules(lists(allow=ME, block=ME)).all_warnings() == [
        f"[decisions] lists {ME}/32 under both allow and block; keep one"
    ]
    with pytest.raises(BadInputError, match=r"lists the site example\.org twice"):
        parse_rules(lists() + "[[decisions.site]]\nnames = ['EXAMPLE.org:80']")
