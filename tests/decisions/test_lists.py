import ipaddress
import json
import random
from pathlib import Path

import pytest

from inline.decisions.lists.reader import Given, read_list
from inline.decisions.model import DecisionType
from inline.errors import BadInputError
from tests.decisions.builders import NOW, automatic, manual

TEMPLATE = manual("block", "::", origin="import")
BOTH = ["203.0.113.7", "198.18.0.0/24"]

STYLES = {
    "plain": "203.0.113.7\n198.18.0.0/24",
    "comments": "#\n# a list\n\n  203.0.113.7 # why\n// more\n; and more\n198.18.0.0/24 ; SBL1\n",
    "scores": "203.0.113.7\t11\n198.18.0.0/24\t3\n",
    "one line": "203.0.113.7, 198.18.0.0/24",
    "one line, semicolons": "203.0.113.7;198.18.0.0/24",
    "one line, spaced semicolons": "203.0.113.7 ; 198.18.0.0/24",
    "ranges": "203.0.113.7-203.0.113.7\n198.18.0.0 - 198.18.0.255\n",
    "netmasks": "203.0.113.7/255.255.255.255\n198.18.0.0 255.255.255.0\n",
    "first, last and length": "203.0.113.7\t203.0.113.7\t32\n198.18.0.0\t198.18.0.255\t24\n",
    "csv": '"first_seen","dst_ip"\n"2030-01-01","203.0.113.7"\n"2030-01-02","198.18.0.0/24"\n',
    "csv, semicolons": "IP Address;Country\n203.0.113.7;XX\n;\n198.18.0.0/24;YY\n",
    "a column that agrees": "ip,decision\n203.0.113.7,block\n198.18.0.0/24,Denied\n",
    "json": json.dumps(BOTH),
    "json lines": '{"cidr": "203.0.113.7/32"}\n{"cidr": "198.18.0.0/24"}\n{"type": "metadata", "records": 2}',
    "a title": "Bad hosts, March\n\n203.0.113.7\n198.18.0.0/24\n",
    "titles and a header": "Seen at 192.0.2.9,,\n,,\nid,ip,note\n1,203.0.113.7,x\n2,198.18.0.0/24,y\n",
    "breaks in a cell": 'ip,note\r\n203.0.113.7,"with\r\n192.0.2.9\r\n\r\n# ""x"""\r\n198.18.0.0/24,y\r\n',
    "a line break before the address": 'note;ip\n"one\ntwo";203.0.113.7\nthree;198.18.0.0/24\n',
    "inches": 'ip,note\n203.0.113.7,19" rack\n198.18.0.0/24,also 19"\n',
    "an unknown header": "seen,offender\nmonday,203.0.113.7\ntuesday,198.18.0.0/24\n",
    "an index column": "\tip\n0\t203.0.113.7\n1\t198.18.0.0/24\n",
    "a length column": "ip;Prefix Length\n203.0.113.7;32\n198.18.0.0;24\n",
    "a spreadsheet's lengths": "ip,prefix\n203.0.113.7,\n198.18.0.0,24.0\n",
    "a mask column": "host,netmask\n203.0.113.7,255.255.255.255\n198.18.0.0,255.255.255.0\n",
    "first and last": "Start,End\n203.0.113.7,203.0.113.7\n198.18.0.0,198.18.0.255\n",
    "a loose length": "203.0.113.7 / 32\n198.18.0.0 /24\n",
    "nginx on one line": "deny 203.0.113.7; deny 198.18.0.0/24;",
    "yaml": "bad:\n  - 203.0.113.7\n  - 198.18.0.0/24\n",
    "an acl of BIND's": 'acl "bad" {\n  203.0.113.7;\n  198.18.0.0/24;\n};\n',
    "a set of nftables": "define bad = {\n  203.0.113.7,\n  198.18.0.0/24\n}\n",
    "ipset": "create bad hash:net\nadd bad 203.0.113.7\nadd bad 198.18.0.0/24\n",
    "dates first": "2030-01-01 12:00:00;203.0.113.7\n2030-01-02 12:00:00;198.18.0.0/24\n",
    "json, wrapped": json.dumps({"meta": {"by": "192.0.2.9"}, "version": "1.0.0.1", "a": {"b": BOTH}}),
    "json, deep": json.dumps({"v": [{"tags": ["x"], "p": {"nets": [each]}} for each in BOTH]}, indent=1),
    "json rows": json.dumps([[each, 3] for each in BOTH]),
    "json ranges": json.dumps([{"ipAddress": BOTH[0]}, {"startIp": "198.18.0.0", "endIp": "198.18.0.255"}]),
    "json lengths": json.dumps({"data": [{"ip": BOTH[0]}, {"network": "198.18.0.0", "cidr": 24}]}),
}
# Any of these words could mean that its address is to be spared.
NOT_UNDERSTOOD = {
    "remarks": "203.0.113.7,good\n198.18.0.0/24 - bad network\n",
    "semicolons": "203.0.113.7;challenge;30d\n198.18.0.0/24;SBL1\n",
    "a column": "ip,status\n203.0.113.7,ok\n198.18.0.0/24,online\n",
    "a cell past the header": "ip\n203.0.113.7,ok\n198.18.0.0/24,ok\n",
    "a column named twice": "ip,note,note\n203.0.113.7,,ok\n198.18.0.0/24,,ok\n",
    "an action": "ip,action\n203.0.113.7,ignore\n198.18.0.0/24,monitor\n",
    "a date to end at": "ip,expiration\n203.0.113.7,2030-01-01\n198.18.0.0/24,1893456000\n",
    "json, by address": json.dumps({BOTH[0]: {"by": "192.0.2.9"}, BOTH[1]: "good"}),
    "json, two lists": json.dumps({"bad": BOTH[:1], "good": BOTH[1:]}),
}


def subjects(text, given=Given.NOTHING):
    found = read_list(text, "list", TEMPLATE, given)
    return [each.subject for each in found.decisions], found.faults


@pytest.mark.parametrize("text", STYLES.values(), ids=STYLES)
def test_each_style_gives_the_same_addresses(text):
    assert subjects(text) == subjects(text, Given.TYPE) == (BOTH, [])


@pytest.mark.parametrize("text", NOT_UNDERSTOOD.values(), ids=NOT_UNDERSTOOD)
def test_what_is_not_understood_is_refused_unless_the_type_is_given(text):
    taken, faults = subjects(text)
    assert BOTH[1] not in taken and len(taken + faults) == 2
    assert all("does not understand" in each for each in faults)
    assert subjects(text, Given.TYPE) == (BOTH, [])


@pytest.mark.parametrize("given", [Given.NOTHING, Given.ALL])
@pytest.mark.parametrize(
    "text",
    [
        *(f"ip,{name}\n192.0.2.9,allow" for name in ("decision", "status", "policy", "note", "")),
        "ip,policy\n192.0.2.9,always allow",
        "ip,Whitelisted\n192.0.2.9,yes",
        "ip,blocked\n192.0.2.9,FALSE",
        "ip,type,action\n192.0.2.9,block,allow",
        "allowed_ip,note\n192.0.2.9,office",
        "192.0.2.9,allow,30d,office",
        "192.0.2.9;allow;30d",
        "192.0.2.9 ; allow",
        "add bad 192.0.2.9 nomatch",
        '{"192.0.2.9": "allow"}',
        '{"policy": "allow", "addresses": ["192.0.2.9"]}',
        '[{"ip": "192.0.2.9", "rule": {"verdict": "accept"}}]',
        "203.0.113.64 netmask 255.255.255.192",
        "203.0.113.64,26",
        "203.0.113.65,26",
        "203.0.113.64 x /26",
        "203.0.113.65 255.255.255.192",
        "203.0.113.10,203.0.113.20",
        "203.0.113.10 203.0.113.20 7",
        "ip,prefix\n198.18.0.0,",
        "ip,ip_end\n203.0.113.10,203.0.113.20",
        "ip,size\n203.0.113.64,26",
        "ip\n203.0.113.64 netmask 255.255.255.192",
    ],
)
def test_an_exception_or_a_network_is_never_taken_for_one_blocked_address(text, given):
    taken, faults = subjects(text, given)
    assert (taken, len(faults)) == ([], 1)


def test_a_title_that_says_the_opposite_is_a_bad_line():
    assert subjects("whitelist:\n  - 192.0.2.9")[1][0].startswith('list: line 1: says "whitelist:"')


def test_the_table_that_list_prints_is_not_read_as_a_list():
    assert subjects("ADDRESS  TYPE  SITE  LEFT  ORIGIN\n203.0.113.7  block  all  1h55m  import")[0] == []
    assert "leave it empty for all" in subjects("ip,site\n203.0.113.7,all")[1][0]


def test_semicolons_part_addresses():
    three = ["203.0.113.7", "203.0.113.8", "203.0.113.9"]
    assert subjects("; ".join(three)) == subjects(" ; ".join(three)) == (three, [])


def test_an_ipv6_address_may_stand_in_brackets():
    assert subjects("[2001:db8::1]\n[2001:db8:1::]/48") == (["2001:db8::1", "2001:db8:1::/48"], [])


def test_an_uneven_range_becomes_several_networks():
    found = read_list("2001:db8::1-2001:db8::4", "list", TEMPLATE)
    assert [each.subject for each in found.decisions] == ["2001:db8::1", "2001:db8::2/127", "2001:db8::4"]


def test_a_lines_comment_is_its_reason_unless_one_is_given():
    line = "203.0.113.7 ; SBL1 \x1b[2J"
    assert read_list(line, "list", TEMPLATE).decisions[0].reason == r"SBL1 \x1b[2J"
    assert read_list(line, "list", TEMPLATE._replace(reason="mine")).decisions[0].reason == "mine"


def test_crowdsecs_columns_set_the_type_and_the_duration():
    (decision,) = read_list("duration,value,type\n2h,203.0.113.7,captcha", "list", TEMPLATE).decisions
    assert (decision.type, decision.expires) == ("challenge", NOW + 7200)


def test_an_export_comes_back_whole():
    decisions = [
        automatic("deny", None, session="a+/=", site="example.org"),
        manual("allow", "::1", reason="é"),
    ]
    assert (
        read_list(json.dumps([each.to_json() for each in decisions]), "list", TEMPLATE).decisions == decisions
    )


@pytest.mark.parametrize(
    "line",
    [
        "203.0.113",
        "203.0.113.7:80",
        "example.org",
        "<html>",
        "203.0.113.9-203.0.113.1",
        "203.0.113.1-9",
        "203.0.113.7 203.0.113.999",
        "203.0.113.7,192.0.2.1,scan",
        "198.18.0.0 24",
        "198.18.0.0;24",
        "arin|US|ipv4|198.18.0.0|1024|20300101",
        "198.18.0.0 198.18.0.255",
        "198.18.0.1 to 198.18.0.9",
        "203.0.113.7 /24",
        "allow 192.0.2.9;",
        "192.0.2.9,allow,30d",
        "-A INPUT -s 192.0.2.9 -j ACCEPT",
        "-A INPUT ! -s 192.0.2.9 -j DROP",
        "from 203.0.113.7 to 198.51.100.1",
        "Made by 192.0.2.9",
        "-A INPUT -s 192.0.2.9 -p tcp --dport 22 -j DROP",
        "<td>203.0.113.7</td>",
        '{"ip": "203.0.113.7", "prefix": 24}',
        '{"source": "203.0.113.7", "target": "198.51.100.1"}',
        '{"ip": "", "reporter": "192.0.2.9"}',
        '{"ip": "198.18.0.0", "prefix": "n/a"}',
        '{"cidr": 5}',
        "{",
        '""',
        '{"ip": "::1", "type": "maybe"}',
    ],
)
def test_a_bad_line_is_named(line):
    (fault,) = read_list(f"# list\n203.0.113.7\n{line}\n", "list", TEMPLATE).faults
    assert fault.startswith("list: line 3: ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("203.0.113.7:8080", "leave out the port"),
        ("# proxies\n[2001:db8::1]:80", "leave out the port"),
        ("203.000.113.007", "may mean octal"),
        ("203.0.113.007 12", "may mean octal"),
        ("203.0.113.*", "write a network as"),
        ("0.0.0.0 ads.example.org", "as a hosts file does"),
        ("<!DOCTYPE html><body>Too many requests from 203.0.113.7 today</body>", "before its address"),
        ("<p>Your address, 203.0.113.7, is banned.</p>", "before its address"),
    ],
)
def test_a_near_miss_is_refused_with_its_cause(text, cause):
    found = read_list(text, "list", TEMPLATE)
    assert found.decisions == [] and cause in found.faults[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [('["203.0.113.7",', "starts like JSON"), ("[" * 100_000, "nested too deeply")],
    ids=["cut short", "deep"],
)
def test_broken_json_is_refused(text, cause):
    with pytest.raises(BadInputError, match=cause):
        read_list(text, "list", TEMPLATE)


def sample(name):
    return (Path(__file__).with_name("lists") / f"list-{name}").read_text(encoding="utf-8")


def meaning(found):
    return [f"{each.type} {each.subject} {each.expires - NOW}" for each in found.decisions]


SAMPLES = {
    "prefix-column.csv": ["block 198.18.0.0/24 100"],
    "sep-line.csv": ["block 203.0.113.7 7200", "allow 192.0.2.9 2592000"],
    "prefixes-object.json": ["block 192.0.2.0/27 100", "block 2001:db8:1::/64 100"],
    "start-end-header.txt": ["block 198.18.1.0/24 100"],
    "nginx-deny.conf": ["block 203.0.113.7 100", "block 198.18.0.0/24 100"],
    "cscli-raw.csv": ["block 203.0.113.7 14350", "challenge 198.18.0.0/24 3720"],
    "accent.txt": ["block 203.0.113.7 100"],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_published_lists(name):
    found = read_list(sample(name), name, TEMPLATE)
    assert (meaning(found), found.faults, found.notes) == (SAMPLES[name], [], [])


@pytest.mark.parametrize("given", [Given.NAME, Given.TYPE, Given.ALL])
def test_someone_elses_list_cannot_allow(given):
    found = read_list(sample("feed-that-allows.json"), "list", TEMPLATE, given)
    assert meaning(found) == ["block 198.18.0.0/24 100"]
    assert found.faults == ['list: line 2: says "allow", but this list was asked to block']


def test_someone_elses_list_cannot_outlast_or_disown_what_was_asked_for():
    forged = manual("challenge", "203.0.113.7", 10**8, site="example.org").to_json()
    text = json.dumps([forged, {"ip": "203.0.113.8", "duration": "9w"}, {"ip": "::2", "duration": "9s"}])
    found = read_list(text, "list", TEMPLATE, Given.TYPE)
    assert meaning(found) == ["block 203.0.113.7 100", "block 203.0.113.8 100", "block ::2 9"]
    assert {(each.origin, each.site) for each in found.decisions} == {("import", "")}
    assert "2 lines asked for a longer life" in found.notes[0]


def test_a_list_of_allows_takes_nothing_that_is_listed_for_refusal():
    text = json.dumps({"allowed": ["192.0.2.9"], "cidr_blocks": ["192.0.2.8"], "blocked": ["203.0.113.7"]})
    found = read_list(text, "list", TEMPLATE._replace(type=DecisionType.ALLOW), Given.TYPE)
    assert meaning(found) == ["allow 192.0.2.9 100", "allow 192.0.2.8 100"]
    assert found.faults == ['list: blocked[0]: says "blocked", but this list was asked to allow']


@pytest.mark.parametrize("first", ["example.org", "203.0.113", "203.0.113.x # typo", "<html>", "2001:db8"])
def test_a_bad_first_entry_is_not_taken_for_a_title(first):
    assert len(read_list(f"{first}\n203.0.113.7\n", "list", TEMPLATE).faults) == 1


def test_ranges_are_cut_as_the_standard_library_cuts_them():
    chance = random.Random(1)
    for low, high in [(0, 2**32 - 1), *(sorted(chance.sample(range(2**32), 2)) for _ in range(50))]:
        ends = [ipaddress.IPv4Address(each) for each in (low, high)]
        found = read_list("{}-{}".format(*ends), "list", TEMPLATE).decisions
        assert [each.address.network for each in found] == list(ipaddress.summarize_address_range(*ends))


REFUSED = {
    "line 2: has a quote that does not end": lambda: 'ip,note\n203.0.113.7,"cut sho\n198.18.0.0/24,y\n',
    "mixes exported decisions": lambda: sample("feed-that-allows.json"),
    "address of its own and also a list": lambda: json.dumps({"ip": "192.0.2.9", "nets": BOTH}),
    "over 500,000 addresses": lambda: "1::1-ffff::fffe\n" * 9000,
    "over 100 bad entries": lambda: "junk!\n" * 200,
    "over 2,000,000 lines": lambda: "\n" * 2_000_001,
    "more values than": lambda: "[" + "[]," * 2_000_000,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_list_that_is_unclear_or_past_a_limit_is_refused_whole(cause):
    with pytest.raises(BadInputError, match=cause):
        read_list(REFUSED[cause](), "list", TEMPLATE, most_faults=100)


CROWDSEC = {"duration": "3h5m8.12s", "origin": "cscli", "scope": "Ip", "type": "ban", "value": "203.0.113.7"}
SEEN_FROM = [{"meta": [{"key": "SourceRange", "value": "203.0.113.0/24"}]}]
ONE, NETWORK, FAMILIES = ["203.0.113.7"], ["198.18.0.0/24"], ["198.18.0.0/24", "2001:db8::/40"]
PUBLISHED = {
    "CrowdSec's API": ({"new": [CROWDSEC | {"uuid": "a-b", "simulated": False}], "deleted": None}, ONE),
    "cscli": ([{"scenario": "ssh-bf", "decisions": [CROWDSEC], "events": SEEN_FROM}], ONE),
    "AbuseIPDB": (
        "ipAddress,countryCode,abuseConfidenceScore,lastReportedAt\n203.0.113.7,NO,100,2030-01-01T00:00:00Z",
        ONE,
    ),
    "Feodo": ("first_seen_utc,dst_ip,c2_status,last_online,malware\n2030,203.0.113.7,online,2030,Bot", ONE),
    "DShield": ("198.18.0.0\t198.18.0.255\t24\t3000\tSOME NET\tUS\tabuse@example.org", NETWORK),
    "a geofeed": ("198.18.0.0/24,NL,NL-NH,Amsterdam,1098 XH\n2001:db8::/40,SG,,Singapore,", FAMILIES),
    "AWS": (
        {
            "prefixes": [{"ip_prefix": FAMILIES[0], "service": "S3", "network_border_group": "us-east-1"}],
            "ipv6_prefixes": [{"ipv6_prefix": FAMILIES[1], "region": "us-east-1"}],
        },
        FAMILIES,
    ),
    "Fastly": ({"addresses": FAMILIES[:1], "ipv6_addresses": FAMILIES[1:]}, FAMILIES),
    "Oracle": ({"regions": [{"region": "a", "cidrs": [{"cidr": NETWORK[0], "tags": ["OCI"]}]}]}, NETWORK),
    "Atlassian": (
        {"items": [{"network": "198.18.0.0", "mask_len": 24, "cidr": NETWORK[0], "mask": "255.255.255.0"}]},
        NETWORK,
    ),
    "Cisco's wildcard": ("198.18.0.0 0.0.0.255", NETWORK),
}


@pytest.mark.parametrize(("content", "addresses"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_well_known_format_needs_no_option(content, addresses):
    found = read_list(content if isinstance(content, str) else json.dumps(content), "list", TEMPLATE)
    assert (found.faults, [each.subject for each in found.decisions]) == ([], addresses)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ip,type\n203.0.113.7,", "has an empty type"),
        ("ip,action,reason\n203.0.113.7", "has an empty type"),
        ('[{"ip": "203.0.113.7", "type": null}]', "has an empty type"),
        ('[{"ip": "203.0.113.7", "tags": ["office", "trusted"]}]', 'says "trusted"'),
        ("ip,doNotBlock\n203.0.113.7,yes", "does not understand"),
        ("203.0.113.7,OK", "does not understand"),
    ],
)
def test_a_row_that_may_not_mean_a_block_is_not_blocked(text, cause):
    found = read_list(text, "list", TEMPLATE)
    assert not found.decisions and cause in found.faults[0]
