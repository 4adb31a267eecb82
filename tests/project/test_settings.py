"""Settings as people type them."""

import decimal
import re
from datetime import timedelta
from pathlib import Path

import pytest
from celery import Celery
from celery.exceptions import ImproperlyConfigured

from failwell.settings import DAY, PARSERS, Settings, read

MB = 1024**2


def conf_with(**settings):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(settings)
    return app.conf


ACCEPTED = {
    "lease": {
        90: [90, 90.0, "90", " 90s ", "1.5m", "1m30s", "1 min 30 sec", timedelta(seconds=90)],
        1.5: ["1500ms", "1,500 ms", decimal.Decimal("1.5")],
    },
    "keep_unsuccessful_for": {0: [0, "0"], 14 * DAY: ["14d", "14 Days", "2w", "336H", "1w, 7d"]},
    "keep_succeeded": {0: [0, "0"], 16_100: [16100, 1.61e4, "16,100", "16_100", "16.1k"]},
    "max_bytes": {64 * MB: [64 * MB, "64MB", "64 mb", "64M", "64MiB", "64Mi", "0.0625GB"]},
    "redact": {("iban", "pin"): ["IBAN, pin", "iban pin", ["iban", " PIN"], ("iban", "pin")]},
    "stop_on": {
        (KeyError,): [KeyError, [KeyError], "KeyError", "builtins:KeyError"],
        (SystemExit, decimal.Overflow): ["SystemExit, decimal.Overflow"],
    },
    "namespace": {"shop": [" shop\n"], None: ["", "  ", None]},
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    for expected, forms in ACCEPTED[name].items():
        for form in forms:
            assert read(conf_with(**{f"failwell_{name}": form}), name) == expected, form


REFUSED = {
    "lease": ["soon", "15 parsecs", "1 30", "1,5s", "-5", -5, 0, "500ms", True, float("nan"), [15]],
    "keep_succeeded": [1.5, "1.5", "ten", "10s", float("inf"), "10 000"],
    "max_crashes": [0],
    "max_bytes": ["10%", "lots", "1h"],
    "stop_on": ["NoSuchError", "no.such.Error", ".relative", "os.path", int, [KeyError()]],
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_setting_the_value_and_the_fix(name):
    for form in REFUSED[name]:
        expected = re.escape(f"failwell_{name} is {form!r}. Set it to ")
        with pytest.raises(ImproperlyConfigured, match=expected):
            read(conf_with(**{f"failwell_{name}": form}), name)


def test_upper_case_and_djangos_namespace():
    assert Settings.of(conf_with(FAILWELL_LEASE="1m")).lease == 60
    app = Celery(broker="memory://", set_as_current=False)
    app.config_from_object({"CELERY_FAILWELL_KEEP_SUCCEEDED": 0}, namespace="CELERY")
    assert Settings.of(app.conf) == Settings(keep_succeeded=0)


def test_the_byte_budget():
    assert [Settings().byte_budget(size * MB) for size in (0, 100, 9000)] == [
        512 * MB,
        10 * MB,
        512 * MB,
    ]
    assert Settings(max_bytes=900 * MB).byte_budget(1000 * MB) == 900 * MB


def test_the_reference_has_every_setting_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `failwell_(\w+)` \| (.*?) \|", page, re.MULTILINE))
    assert rows.keys() == PARSERS.keys()
    for name, cell in rows.items():
        if default := getattr(Settings, name, None):
            assert PARSERS[name](cell.strip('`"')) == default, name
