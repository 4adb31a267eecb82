"""Chromium at the dashboard's own server with Redis, and in Django with PostgreSQL."""

import re
import sys
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

from apps.front_ends import Desk
from support import wait_for
from support.ports import free_port
from support.processes import Process


class Operator:
    def __init__(self, desk, browser, in_django):
        self.desk, self.browser, self.in_django, self.port = desk, browser, in_django, 0

    def start(self, sign_in=True):
        if self.in_django:
            line = [sys.executable, "-m", "apps.front_ends.django_site", self.port]
            self.server = Process("django", line, env=self.desk.shell_environment())
        else:
            self.server = self.desk.start("web", "--port", self.port)
        self.server.wait_until_ready("Ctrl-C")
        self.link = re.search(r"http://\S+", self.server.log())[0]
        self.port = urlsplit(self.link).port
        if sign_in:
            self.sign_in()

    def sign_in(self):
        self.browser.get(self.link)

    def visit(self, path):
        self.browser.get(f"http://127.0.0.1:{self.port}{'/ops' * self.in_django}{path}")

    def text(self):
        script = "return (document.querySelector('dialog') ?? document.body)?.innerText ?? ''"
        return " ".join(self.browser.execute_script(script).split())

    def sees(self, *texts):
        wait_for(lambda: all(one in self.text() for one in texts), what=repr(texts))

    def control(self, label):
        named = f"//*[self::a or self::button][normalize-space()='{label}']"
        return self.browser.find_elements(By.XPATH, named)[-1]

    def open(self, label):
        self.control(label).click()
        wait_for(lambda: self.browser.find_elements(By.TAG_NAME, "dialog"), what="a dialog")

    def field(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, f"dialog input{selector}")

    def agree(self):
        button = self.browser.find_element(By.CSS_SELECTOR, "dialog button")
        ActionChains(self.browser).reset_actions()  # Or its count of clicks would go on.
        ActionChains(self.browser).double_click(button).perform()

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


@pytest.fixture(scope="module")
def chrome(chromium):
    options = webdriver.ChromeOptions()
    options.binary_location = str(chromium.binary)
    for argument in chromium.args:
        options.add_argument(argument)
    # Selenium would pick a port that any outgoing connection can take before the driver does.
    service = webdriver.ChromeService(str(chromium.driver), port=free_port())
    with webdriver.Chrome(options, service) as browser:
        yield browser


@pytest.fixture(scope="module", params=["redis", "postgres"])
def at_work(request, servers, chrome):
    with Desk(*servers(request.param), **getattr(request.module, "SETTINGS", {})) as desk:
        operator = Operator(desk, chrome, in_django=request.param == "postgres")
        operator.worker = desk.worker()
        operator.start()
        yield operator
        operator.server.kill()


@pytest.fixture
def me(at_work):
    at_work.resize(1200, 800)
    yield at_work
    # Chromium logs whatever the policy blocks, and every script error.
    assert [one for one in at_work.browser.get_log("browser") if one["source"] != "network"] == []
