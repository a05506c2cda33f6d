import pytest

from inline.errors import BadInputError, InlineError
from inline.rules.load import parse_rules
from inline.web.setup import SECRET_FILE, prepare
from tests.web.offline import HASH

SITE = '[[http.site]]\nnames = ["a.test"]\n'


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ('[http]\nsecret = " "', "http.secret: must be text that is not empty"),
        ('[http]\nadmin_listen = "127.0.0.1:8081"', "admin_listen needs a port of its own"),
        ('[[http.rule]]\nregex = "a(?=b)"\ndecision = "deny"', "RE2's syntax (invalid perl operator"),
        ('[[http.rule]]\nregex = ""\ndecision = "deny"', "would match everything"),
        ('[[http.rule]]\nregex = "a"\ndecision = "deny"\ninterval = 0', "above 0"),
        ('[[http.rule]]\nregex = "a"\ndecision = "deny"\ninterval = nan', "above 0"),
        ('[[http.rule]]\nregex = "a"', "http.rule[1].decision: is required"),
        (f'{SITE}password_hash = "<base64 string>"', "what `inline password` prints"),
        (f'{SITE}password_hash = "{HASH.replace("ln=4", "ln=30")}"', "over 256 MiB"),
        (f'{SITE}password_from = "b.test"', "not a site with a password_hash"),
        (f'{SITE}protected_paths = ["/admin/*"]', "neither a query nor a wildcard"),
        (f"{SITE}{SITE.replace('a.test', 'A.test:80')}", "lists the host a.test in two sites"),
        ('[[http.site]]\nnames = ["https://a.test/"]', "leave out the scheme"),
        ('http.access_log = ["a", "b", "a"]', "listed twice"),
        ("http.access_log = [1]", "or a list of them"),
        ('http.access_log = "syslog:server=unix:/dev/log"', "needs an IP address"),
        ('http.access_log = "syslog:"', "needs an IP address"),
        ('http.access_log = "syslog:server=[::1],tag=a-b"', "letters, digits and underscores"),
    ],
)
def test_bad_rules_are_named(toml, complaint):
    with pytest.raises(BadInputError) as caught:
        parse_rules(toml)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("toml", "warning"),
    [
        (f'{SITE}protected_paths = ["a"]', "closed to everyone"),
        (f'{SITE}protected_paths = ["/"]\npassword_hash = "{"ab" * 32}"', "unsalted"),
        (f'{SITE}password_hash = "{HASH}"', "protects nothing without protected_paths"),
        (f'{SITE}protected_paths = ["/a b"]\npassword_hash = "{HASH}"', 'the one path "/a b"'),
        (f"{SITE}bind_to_user_agent = true", "bots can share one solution"),
        ('[http.user_agents]\nallow = ["Googlebot"]', "any client can send"),
        ('[http]\nsecret = "secret"', "short enough to guess"),
        ('[[http.rule]]\nregex = "a"\ndecision = "deny"', "no access_log"),
        (
            'http.access_log = "syslog:server=192.0.2.1,tag=nginx,facility=local7"',
            "192.0.2.1:514 has no secret tag",
        ),
        (f'http.session.enabled = false\n{SITE}challenge = "auto"', "cannot spare"),
    ],
)
def test_risky_rules_get_a_warning(toml, warning):
    (given,) = parse_rules(toml).all_warnings()
    assert warning in given


def setup_in(folder, toml="[http]"):
    rules = parse_rules(f'gateway.state_dir = "{folder}"\n{toml}')
    return prepare(rules, rules.http)


def test_a_secret_is_generated_once_and_kept_private(tmp_path):
    secret = setup_in(tmp_path / "state").secret
    assert len(secret) == 64
    assert setup_in(tmp_path / "state").secret == secret != setup_in(tmp_path / "other").secret
    assert (tmp_path / "state" / SECRET_FILE).stat().st_mode & 0o777 == 0o600


def test_an_emptied_secret_file_is_never_used(tmp_path):
    (tmp_path / SECRET_FILE).write_text("\n")
    with pytest.raises(InlineError, match="too short to be the cookie secret"):
        setup_in(tmp_path)


def test_a_page_without_the_marker_is_refused(tmp_path):
    (tmp_path / "page.html").write_text("<p>Hello</p>")
    with pytest.raises(BadInputError, match="must hold <!-- inline --> once"):
        setup_in(tmp_path, f'[http.challenge]\npage = "{tmp_path}/page.html"')


def test_the_web_process_is_not_given_kafkas_rules(tmp_path):
    setup = setup_in(tmp_path, '[http]\n[kafka]\nbrokers = ["127.0.0.1:9"]')
    assert (setup.rules.kafka, setup.wants_reports) == (None, True)
