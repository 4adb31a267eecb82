"""The dashboard in headless Chromium."""

import pytest
from celery import chain
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from apps.front_ends import HOSTILE
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def signed_in(desk, chrome):
    with desk.dashboard() as link:
        chrome.get(link)
        chrome.home = link.partition("/?")[0]
        assert "token" not in chrome.current_url
        yield chrome


@pytest.fixture
def browser(signed_in):
    resize(signed_in, 1200)
    yield signed_in
    # Chromium logs whatever the policy blocks, and every script error.
    assert signed_in.get_log("browser") == []


def resize(browser, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def tab_to(browser, label):
    for _ in range(30):
        press(browser, Keys.TAB)
        if browser.switch_to.active_element.text == label:
            return
    pytest.fail(f"The Tab key never reaches {label!r}")


def wait_to_see(browser, text):
    script = "return document.body?.innerText ?? ''"
    wait_for(lambda: text in browser.execute_script(script), what=repr(text))


def test_an_outage_is_put_right_by_keyboard(desk, browser):
    outage = desk.outage(5)
    outage.mend()
    browser.get(browser.home)
    tab_to(browser, "Resume all")
    press(browser, Keys.ENTER)
    wait_to_see(browser, "Resume 5 runs?")
    press(browser, Keys.ESCAPE)
    wait_for(lambda: browser.switch_to.active_element.text == "Resume all", what="the button")
    press(browser, Keys.ENTER)
    wait_for(lambda: browser.find_elements(By.NAME, "rate"), what="the dialog")[0].send_keys("8/s")
    tab_to(browser, "Resume 5 runs")
    press(browser, Keys.ENTER)
    wait_to_see(browser, "all succeeded")
    desk.wait_until_gone(outage.cause)
    tab_to(browser, "Back to the causes")
    press(browser, Keys.ENTER)
    wait_to_see(browser, "Latest runs")
    assert outage.cause not in browser.page_source
    assert outage.names("done") == [0, 1, 2, 3, 4]


def test_a_run_found_by_search_is_followed_until_it_ends(desk, browser):
    case = desk.case()
    steps = case.step("a", gate="first"), case.step("b", "exception", gate="second")
    desk.seen(chain(*steps).delay())
    browser.get(browser.home)
    press(browser, "/", case.id("b"), Keys.ENTER)
    wait_to_see(browser, "1 running, 1 pending")
    case.open("first")
    wait_to_see(browser, "1 succeeded, 1 running")
    case.open("second")
    wait_to_see(browser, "What went wrong")
    good, bad = browser.find_elements(By.CSS_SELECTOR, ".node rect")
    assert good.value_of_css_property("stroke") != bad.value_of_css_property("stroke")
    ActionChains(browser).click(good).perform()
    wait_to_see(browser, case.id("a"))


def test_it_follows_the_systems_theme_and_remembers_a_choice(browser):
    def is_dark():
        colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
        return int(colour[4:].split(",")[0]) < 128

    browser.get(browser.home)
    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert is_dark() == (scheme == "dark")
    browser.find_element(By.ID, "theme").click()
    browser.refresh()
    assert not is_dark()


def test_long_and_hostile_text_fits_a_narrow_window_and_stays_text(desk, browser):
    outage = desk.outage(1, task=HOSTILE, message=HOSTILE + "x" * 500)
    resize(browser, 360)
    for path in ("/", "/runs", f"/causes/{outage.cause}", f"/runs/{outage.runs[0]}"):
        browser.get(browser.home + path)
        wait_to_see(browser, "<img src=x onerror=alert(1)>")
        assert browser.find_elements(By.CSS_SELECTOR, "main img") == []
        overflow = "const d = document.documentElement; return d.scrollWidth - d.clientWidth"
        assert browser.execute_script(overflow) == 0, path
