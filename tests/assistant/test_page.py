import re

import pytest
from playwright.sync_api import expect

from jaxserve.protocol import Unavailable
from tests.assistant.browser import Relay, chromium, needs_chromium
from tests.assistant.conftest import RETRIEVAL
from tests.assistant.models import Reader, Talker
from tests.fleet.cluster import tenants
from tests.media import cases
from tests.media.pdfs import pdf
from tests.scripted import wait_until

pytestmark = [needs_chromium, pytest.mark.xdist_group("browser")]
COUNTING = " ".join(f"w{n}" for n in range(40))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It must end with no script's error, and nothing that its policy had to block."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.set_default_timeout(15_000)
    expect.set_options(timeout=15_000)
    yield page
    page.close()
    assert faults == []


def send(page, text):
    expect(page.get_by_label("Model")).to_have_value(re.compile("."))
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def answers(page):
    return page.locator(".assistant .text")


def test_it_streams_stops_and_keeps_its_history(serve, page):
    node = serve({}, Talker(COUNTING), policy=tenants(acme={}))
    node.backend.delay = 0.003
    page.goto(node.url)
    page.get_by_label("API key").fill("acme")
    page.keyboard.press("Enter")
    send(page, "First")
    expect(page.locator(".status")).to_have_text("50 tokens · 49 tokens/s")
    node.backend.hold_at = 3
    send(page, "Second")
    expect(answers(page)).to_have_text([COUNTING, "w0 w1 w2"])
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".status").last).to_contain_text("Stopped")
    wait_until(lambda: not node.backend.active)
    page.get_by_role("button", name="New chat").click()
    expect(answers(page)).to_have_count(0)
    page.reload()
    page.get_by_role("button", name="First", exact=True).click()
    expect(page.locator("article")).to_have_text(["First", COUNTING, "Second", "w0 w1 w2"])
    name = page.url.partition("#")[2]
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete First").click()
    expect(page.locator("#chats li")).to_have_count(0)
    assert node.http.get(f"/v1/conversations/{name}", headers={"authorization": "Bearer acme"}).status_code == 404


def test_it_carries_on_after_a_dropped_connection_and_a_reload(serve, page):
    node = serve({}, Talker(COUNTING))
    with Relay(int(node.url.rpartition(":")[2])) as relay:
        node.backend.hold_at = 2
        page.goto(relay.url)
        send(page, "Count")
        expect(answers(page)).to_have_text("w0 w1")
        relay.cut()
        expect(page.locator(".status")).to_contain_text("Reconnecting")
        node.backend.hold_at, relay.up = 4, True
        expect(answers(page)).to_have_text("w0 w1 w2 w3")
        page.reload()
        expect(page.locator("article")).to_have_text(["Count", "w0 w1 w2 w3"])
        node.backend.release.set()
        expect(page.locator(".status")).to_contain_text("50 tokens")
        expect(page.locator("article")).to_have_text(["Count", COUNTING])
    assert len(node.backend.requests) == 1


def test_a_failed_turn_gives_its_text_back(serve, page):
    node = serve({}, Talker(COUNTING))
    node.backend.fail_at = 2, Unavailable("the engine died")
    page.goto(node.url)
    send(page, "Precious words")
    expect(page.get_by_role("alert")).to_have_text("the engine died")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Precious words")
    expect(page.locator("article")).to_have_count(0)


def test_markdown_is_shown_and_markup_stays_text(serve, page):
    markup = "<img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script>"
    reply = f"# Title\n**bold** `{markup}` {markup} [bad](javascript:alert) ![pixel](https://example.org/p)\n"
    reply += (
        f"1. one\n   - inner\n2. two\n\n| a | b |\n|---|---|\n| 2 * 3 * 4 | *c* |\n\n```html\n{markup}\n```\n"
        + ">" * 5000
    )
    page.goto(serve({}, Talker(reply, piece=200)).url)
    send(page, f"**{markup}**")
    expect(page.locator(".status")).to_contain_text("tokens")
    shown = {
        "h2": ["Title"],
        "strong": ["bold"],
        "pre": [markup],
        "ol ul li": ["inner"],
        "td": ["2 * 3 * 4", "c"],
        "a": ["pixel"],
    }
    for selector, texts in shown.items():
        expect(answers(page).locator(selector)).to_have_text(texts)
    expect(page.locator(".user")).to_have_text(f"**{markup}**")
    assert (page.locator("body img, body script").count(), page.title()) == (0, "jaxserve")


def test_a_document_is_cited_and_an_image_goes_to_the_model_that_sees(serve, page):
    node = serve(RETRIEVAL, Talker("Seven years [1]."), Reader(), Talker("A disc.", model="seer", sees_images=True))
    page.goto(node.url)

    def attach(name, kind, data):
        expect(page.get_by_label("Model")).to_have_value("talker")
        page.locator("#files").set_input_files({"name": name, "mimeType": kind, "buffer": data})

    attach("broken.pdf", "application/pdf", b"%PDF-1.4 and no more")
    expect(page.get_by_role("alert")).to_contain_text("not a whole PDF")
    attach("<b>manual.pdf", "application/pdf", pdf("Unpack it.", "The warranty lasts seven years."))
    send(page, "How long is the warranty?")
    expect(page.get_by_role("list", name="Sources")).to_have_text("<b>manual.pdf, page 2")
    attach("disc.png", "image/png", image := cases.saved(cases.picture((40, 30))))
    send(page, "And this?")
    expect(answers(page).last).to_have_text("A disc.")
    assert [each.data for each in node.backends[2].requests[0].images] == [image]
    page.reload()
    expect(page.get_by_role("list", name="Sources")).to_have_text("<b>manual.pdf, page 2")
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 40)
