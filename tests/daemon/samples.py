"""A made-up answer to `status`, of a healthy daemon."""


def status(count=0, **changes):
    return {
        "version": "1",
        "pid": 7,
        "uptime_seconds": 90,
        "mode": "enforcing",
        "modes": {"dns": "enforcing"},
        "fail_open": True,
        "rules": {
            "version": "c4",
            "file": "rules.toml",
            "loaded": 0,
            "last_reload_error": None,
            "confirm_within_seconds": None,
        },
        "rates": {"accept": 0, "slip": 0, "drop": 0, "unjudged": 0, "would_drop": 0},
        "would_drop": 0,
        "dropped_by_kernel": 0,
        "tables": {},
        "faults": [],
        "filters": [],
        "verdicts": {"accept": 4 * count, "slip": count, "drop": count},
        "reasons": {"dns_response_rate": 2 * count},
        "unjudged": {"passed": count, "dropped": count},
        "attacks": [],
        "defences": [],
        "heaviest": [],
        "workers": [{"name": "dns-0", "pid": 8, "waiting": 0, "queue": 5300, "restarts": 0}],
        "firewall": {"intact": True, "repairs": 0},
        "decisions": {
            "in_force": {},
            "loading": False,
            "unsaved": 0,
            "store_fault": None,
            "feeds": [],
            "kafka": None,
        },
        "notify": [],
        "web": {},
    } | changes
