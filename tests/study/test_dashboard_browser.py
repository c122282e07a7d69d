"""The dashboard in headless Chromium, which can reach no host but this one."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from commands import until
from federations import Gate, Site
from watching import start_dashboard

from hedgerow import run
from hedgerow.runs.event_log import log_event

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]

HOSTILE = [
    "<script>window.owned=1</script>",
    '"><img src=x onerror="window.owned=1">',
    "</td></table></main><main>{{ 7 * 7 }}",
    "m" * 90,
    "\u202egnp.exe",
]


@pytest.fixture(scope="module")
def browser():
    alone = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=120_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=alone)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        context.set_default_timeout(120_000)
        yield context.new_page()


def test_hostile_names_stay_text_and_fit_a_phone(commands, page):
    values = np.random.default_rng(0).normal(size=200)
    pandas.DataFrame({"x": values, "y": values > 0, "who": HOSTILE * 40}).to_csv("table.csv", index=False)
    run(dataset="table.csv:label=y,client=who", rounds=3, out="<i>run")
    asked, complaints = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(address := start_dashboard(commands, "<i>run")[1])

    def assert_harmless():
        assert page.evaluate("window.owned") is None and not page.locator("main :is(img, script, i)").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    names = {text.partition(" ")[2] for text in page.locator(".clients a").all_inner_texts()}
    assert names == {*HOSTILE[:-1], r"\u202egnp.exe"}
    log_event(Path("<i>run"), "refused", reason=HOSTILE[1] + HOSTILE[3])
    expect(page.locator(".events")).to_contain_text(HOSTILE[1])
    assert_harmless()
    page.get_by_role("searchbox").fill(HOSTILE[1])
    page.keyboard.press("Enter")
    expect(page.locator(".clients a")).to_have_count(1)
    assert_harmless()
    page.locator(".clients a").click()
    expect(page.locator("h1")).to_contain_text(HOSTILE[1])
    expect(page.get_by_role("img", name="Trust")).to_be_visible()
    assert_harmless()
    assert all(url.startswith(address) for url in asked) and not complaints


def test_an_open_page_follows_a_server_through_its_death_and_says_when_it_is_cut_off(commands, page):
    site, gate = Site(commands, 3), Gate(4)
    site.serve("--strategy mean --rounds 8 --set evaluate_every=1 --set checkpoint_seconds=0")
    dashboard, address = start_dashboard(commands)
    page.goto(address)
    page.get_by_role("searchbox").fill("half typed")
    expect(page.locator("header")).to_contain_text("0 of 3 are connected")
    for client in range(3):
        site.join(client, kind=gate.Held, patience=300)
    expect(page.locator("header")).to_contain_text("running round 3 of 8")
    expect(page.locator("#now")).to_contain_text("3 of 3")
    site.server.kill()
    expect(page.locator("#state")).to_have_text("dead")
    gate.opened.set()
    site.serve("--resume")
    expect(page.locator("#state")).to_have_text("finished")
    expect(page.locator(".events")).to_contain_text("after round 3. It had ended without a word")
    expect(page.get_by_role("searchbox")).to_have_value("half typed")

    dashboard.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    until(lambda: dashboard.poll() is not None)
    fresh = start_dashboard(commands, f"run --port {address.split(':')[2].partition('/')[0]}")[1]
    expect(page.get_by_role("alert")).to_contain_text("has been restarted")
    page.goto(fresh)
    expect(page.locator("#state")).to_have_text("finished")
