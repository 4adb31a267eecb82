"""Secrets are hidden in all their usual forms, and ordinary text is left alone."""

import datetime
import html
import json
import uuid
from decimal import Decimal
from urllib.parse import quote, quote_plus

import pytest
from celery import Celery

import failwell
from failwell.testing import Worker

SECRET = "Zq7hunter2Xw"


@pytest.fixture(scope="module")
def run():
    """Gives the step of a task that raises ``text``, or that succeeds if there is none."""
    app = Celery("redaction", broker="memory://", backend="cache+memory://", set_as_current=False)
    failwell.install(app)
    app.conf.failwell_redact = ["iban"]
    texts = []

    @app.task(name="call", shared=False)
    def call(value=None, password=None, **more):
        if text := texts.pop():
            token = fetch_token(text)
            return token.strip()
        return None

    def fetch_token(text):
        raise RuntimeError(text)

    def step(text, *args, **kwargs):
        texts.append(text)
        result = call.delay(*args, **kwargs)
        worker.drain()
        return failwell.report(result, app=app).steps[0]

    with Worker(app) as worker:
        yield step


FORMS = [
    "Authorization: Basic $",
    "authorization: $",
    'Authorization: Digest username="ada", response="$"',
    "Authorization: AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host, Signature=$",
    "Proxy-Authorization: Token $",
    "Cookie: theme=dark; sid=$",
    "x-api-key: $",
    "Ocp-Apim-Subscription-Key: $",
    "[('X-Api-Key', '$')]",
    "{b'authorization': b'Basic $'}",
    "password: $",
    "password = $",
    "password => '$'",
    "Password:$",
    "password='two words $'",
    "password=a,b($",
    "AccessToken: $",
    "InvalidToken: $",
    "iban: $",
    '{"client_secret" : "it is $"}',
    '"{\\"password\\": \\"$\\"}"',
    "{'token': ['a', '$']}",
    "env['DB_PASS'] = '$'",
    "<password>$</password>",
    "Server=db;Uid=ada;Pwd=$;",
    "Server=db;Password=two $;Encrypt=yes",
    "DRIVER={x};PWD={a;$}",
    "AccountName=a;AccountKey=$==;",
    "host=db password=$ user=ada",
    "GET /maps?key=$&q=a",
    "https://s3/a?X-Amz-Signature=$",
    "https://blob/a?sv=1&sig=$%3D",
    "https://a/back?code=$$",
    "https://a/?next=%2Fb%3Fkey%3D$%26c%3D1",
    "https://$@github.com/a.git",
    "https://$:x-oauth-basic@github.com",
    "https://$:@api.example",
    "redis://:$@cache",
    "postgres://ada:a/$@db/shop",
    "amqp://ada:a@b/$#?@mq",
    "https://ada:a/b@$@host/c",
    "https://ada@shop.example:$@host",
    '"https:\\/\\/ada:$@host"',
    "mysql --password $ shop",
    "mysql -u ada -p$ shop",
    "/usr/bin/curl -s -u ada:$ https://a",
    "redis-cli -a $ ping",
    "Command '['mysql', '--password', '$']' returned 1",
    "Command '['sshpass', '-p', '$', 'ssh']' returned 1",
    "Command '['mysql', '-p$']' returned 1",
    "sent Bearer $",
    "bad key sk_live_$",
    "eyJhbGciOiJI.eyJzdWIiOiIx.$",
    "-----BEGIN RSA PRIVATE KEY-----\nMIIE$\n$\n-----END",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_hidden_in_an_error_and_in_an_argument(run, form):
    text = form.replace("$", SECRET)
    error = run(f"refused {text}").error
    assert error.message.startswith("refused")
    assert "hunter2" not in error.message + error.traceback
    step = run(None, text)
    assert step.state == "succeeded"
    assert "***" in step.arguments or step.arguments.endswith("...'")
    assert "hunter2" not in step.arguments


@pytest.mark.parametrize(
    "text",
    [
        "Invalid token: expired",
        "InvalidToken: Signature has expired",
        "password: This field is required.",
        "the password is wrong, and the token too",
        "KeyError: 'password'",
        "missing fields ['password', 'email']",
        "max_tokens=4096, total_tokens: 5000, token_type=bearer",
        "token=None",
        "duplicate key: order_id, key=17",
        "author: ada, passed: 3, shipping=fast, mapping: none",
        "Bearer authentication and Basic authentication are off",
        "https://medium.com/@ada and http://api:8080/users/ada@shop.example?code=US",
        "ssh://git@github.com/a.git, postgres://ada@db:5432/shop",
        "mkdir -p out; psql -p 5432 --no-password shop; docker login --password-stdin hub",
        "secrets.py:12 in token_url=https://a/b",
    ],
)
def test_ordinary_text_is_left_alone(run, text):
    assert run(text).error.message == text


def test_code_in_a_traceback_is_left_alone(run):
    assert "token = fetch_token(text)" in run("it broke").error.traceback


@pytest.mark.parametrize(
    "encode",
    [
        quote,
        quote_plus,
        lambda text: quote(quote(text, ""), ""),
        lambda text: quote(text, "").replace("%2F", "%2f").replace("%C3%A9", "%c3%a9"),
        json.dumps,
        lambda text: repr(json.dumps(text)),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: repr(text.encode()),
        html.escape,
    ],
)
def test_an_escaped_copy_of_a_secret_argument_is_hidden(run, encode):
    password = 'hunter2 é/"&'
    assert "hunter2" not in run(f"sent {encode(password)}", password=password).error.message


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (["mysql", "--password", SECRET], "['mysql', '--password', ***]"),
        (["mysql", f"-p{SECRET}", "shop"], "['mysql', '-p***', 'shop']"),
        (["sshpass", "-p", SECRET], "['sshpass', '-p', ***]"),
        (["sync", f"--token={SECRET}"], "['sync', '--token=***']"),
        (f"https://{SECRET}@host/a", "'https://***@host/a'"),
        (f"postgres://ada:{SECRET}@db", "'postgres://ada:***@db'"),
    ],
)
def test_a_secret_found_in_an_argument_is_hidden_in_the_error_too(run, value, shown):
    step = run(f"{SECRET} was refused", value)
    assert (step.arguments, step.error.message) == (f"value={shown}", "*** was refused")


def test_a_count_of_tokens_is_no_secret(run):
    step = run("4096 is over 123456", max_tokens=4096, token=123456)
    assert step.arguments == "max_tokens=4096, token=***"
    assert step.error.message == "4096 is over ***"


@pytest.mark.parametrize(
    "value",
    [
        (1, (2.5, None), {3: True}, [[[["deep"]]]]),
        'it\'s a "line"\n\\é',
        "x" * 5000,
        "some words " * 500,
        list(range(2000)),
        [1] * 2000 + ["last"],
        {f"key{n}": f"value {n}" for n in range(200)},
        [datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.date(2026, 1, 2)],
        [uuid.UUID(int=5), Decimal("1.50"), b"bytes", b"\xff"],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_celerys_own_argsrepr_is_not_taken_for_a_mask(run, value):
    step = run("order-17 failed", value, "hunter2", order="order-17", other=value)
    assert step.arguments.startswith("value=")
    assert step.error.message == "order-17 failed"


@pytest.mark.parametrize(
    "unit",
    [
        *("a", "a ", "a-", "://", "://a:", "://a:b@", "@", "\\", "'", "%3D", "eyJ", "eyJaaaaaaaa-"),
        *("token=", "token='", "token=[", "token: is ", "tokens=1,", "--token ", "--token -"),
        *("<token>", "?code=", "cookie: a;", "mysql ", "mysql -p--", "bearer ", "PRIVATE KEY-----"),
        *("TokenError: a,", "TokenError:", 'authorization: ="', '  File "a\n    token=a,'),
    ],
)
def test_a_huge_repetitive_error_is_reported(run, unit):
    """A pattern that backtracks would run into the suite's timeout."""
    assert run("=" + unit * (100_000 // len(unit))).state == "failed"
