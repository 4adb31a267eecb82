"""The dashboard's forms, filled in as a browser without JavaScript would."""

import re
from html import unescape

from support import wait_for


def read(response, status=200):
    """The page's text."""
    assert response.status_code == status, response.text
    return " ".join(unescape(re.sub("<[^>]*>", " ", response.text)).split())


def hidden(html):
    return dict(re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', html))


def confirm(client, path, **fields):
    return client.post(path, data=hidden(client.get(path).text) | fields)


def finished(client, response):
    """The text of a bulk action's page, once it has ended."""
    assert response.status_code == 303, response.text

    def look():
        text = read(client.get(response.location))
        return "It goes on if you leave" not in text and text

    return wait_for(look, what="the bulk action")
