import json

import pytest

from inline.decisions.list_files import read_list
from inline.errors import BadInputError
from tests.decisions.builders import NOW, automatic, manual

TEMPLATE = manual("block", "::", origin="import")
BOTH = ["203.0.113.7", "198.18.0.0/24"]

STYLES = {
    "plain": "203.0.113.7\n198.18.0.0/24",
    "comments": "#\n# a list\n\n  203.0.113.7 # why\n// more\n; and more\n198.18.0.0/24;SBL1\n",
    "scores": "203.0.113.7\t11\n198.18.0.0/24\t3\n",
    "remarks": "203.0.113.7,seen by,192.0.2.9\n198.18.0.0/24 bad network\n",
    "one line": "203.0.113.7, 198.18.0.0/24",
    "one line, semicolons": "203.0.113.7;198.18.0.0/24",
    "ranges": "203.0.113.7-203.0.113.7\n198.18.0.0 - 198.18.0.255\n",
    "netmasks": "203.0.113.7/255.255.255.255\n198.18.0.0 255.255.255.0\n",
    "first, last and length": "203.0.113.7\t203.0.113.7\t32\t9\n198.18.0.0\t198.18.0.255\t24\t7\tAS1\n",
    "csv": '"first_seen","dst_ip"\n"2030-01-01","203.0.113.7"\n"2030-01-02","198.18.0.0/24"\n',
    "csv, semicolons": "IP Address;Country\n203.0.113.7;XX\n;\n198.18.0.0/24;YY\n",
    "json": json.dumps(BOTH),
    "json lines": '{"cidr": "203.0.113.7/32"}\n{"cidr": "198.18.0.0/24"}\n{"type": "metadata", "records": 2}',
}


@pytest.mark.parametrize("text", STYLES.values(), ids=STYLES)
def test_each_style_gives_the_same_addresses(text):
    found = read_list(text, "list", TEMPLATE)
    assert ([each.subject for each in found.decisions], found.faults) == (BOTH, [])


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
        '{"cidr": 5}',
        "{",
        '""',
        '{"ip": "::1", "type": "maybe"}',
    ],
)
def test_a_bad_line_is_named(line):
    (fault,) = read_list(f"# list\n203.0.113.7\n{line}\n", "list", TEMPLATE).faults
    assert fault.startswith("list: line 3: ")


@pytest.mark.parametrize("text", ['["203.0.113.7",', "[" * 100_000], ids=["cut short", "deep"])
def test_broken_json_is_refused(text):
    with pytest.raises(BadInputError, match="starts like JSON"):
        read_list(text, "list", TEMPLATE)
