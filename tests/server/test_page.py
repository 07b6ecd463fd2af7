"""The chat page in a real browser. Set SCREENSHOTS to a folder to see what each test ends with."""

import io
import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.scripted import PATIENCE, ScriptedModel

expect.set_options(timeout=PATIENCE * 1000)
RICH = """\
## Sorting

Use **sorted**, or see [the manual](https://example.com/).

```python
def by_length(words):  # shortest first
    return sorted(words, key=len) if words else ["none", 0]
```

| call | copies |
|---|--:|
| `sorted` | 1 |
"""
HOSTILE = """\
<img src=x onerror="document.title='run'"> <script>document.title='run'</script>
![leak](http://127.0.0.1:9/secret) [click](javascript:alert(1))

```"><b>
</code><b>bold</b>
```
"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs the system package chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def visit(browser, request):
    """Opens a server's page. It must raise no error, and ask nothing of any other address."""
    pages, faults = [], []

    def open_page(served, **device):
        address = f"http://127.0.0.1:{served.port}/"
        page = browser.new_page(**device)
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.route(lambda url: not url.startswith(address), lambda r: (faults.append(r), r.abort()))
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png")
        page.close()
    assert not faults


def say(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")


def answered(page, text):
    last = page.locator(".assistant").last
    expect(last.locator(".text")).to_contain_text(text)
    expect(last).to_have_attribute("aria-busy", "false")
    return last


def test_an_answer_shows_markdown_code_folded_reasoning_and_figures(agent, visit):
    page = visit(agent(f"<think>A built-in will do.</think>{RICH}", "Yes."))
    say(page, "How do I sort?")
    answer = answered(page, "copies")
    expect(answer.get_by_role("heading")).to_have_text("Sorting")
    expect(answer.locator("pre .hljs-keyword").first).to_have_text("def")
    expect(answer.get_by_role("cell", name="1")).to_have_css("text-align", "right")
    expect(answer.get_by_text("A built-in will do.")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("A built-in will do.")).to_be_visible()
    expect(answer.locator(".status")).to_contain_text("tokens/s · 0 of")
    say(page, "Sure?")
    expect(answered(page, "Yes.").locator(".status")).not_to_contain_text("· 0 of")


def test_no_text_becomes_markup(agent, visit):
    page = visit(agent(HOSTILE))
    say(page, "<b>mine</b>")
    answered(page, "</code><b>bold</b>")
    expect(page.locator("body :is(img, b, script, a[href^=javascript])")).to_have_count(0)
    expect(page.get_by_text("<b>mine</b>", exact=True)).to_have_count(2)  # and as the title
    expect(page).to_have_title("tokenmill")


def test_progress_shows_and_escape_stops_the_work(serve, visit):
    model = ScriptedModel("red green", ends=False, context=4096)
    model.runner.pause_at = 3
    page = visit(serve(model))
    say(page, "word " * 300)
    expect(page.locator(".status")).to_contain_text("Reading the prompt")
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".status")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    model.runner.resume.set()
    model.wait_until_idle()
    assert model.cancelled


def test_editing_and_regenerating_replace_what_follows(agent, visit):
    served = agent("One.", "Two.", "Three.")
    page = visit(served)
    say(page, "first")
    answered(page, "One.").get_by_role("button", name="Regenerate").click()
    answered(page, "Two.")
    page.keyboard.press("ArrowUp")
    page.get_by_label("Edit message").fill("second")
    page.keyboard.press("Enter")
    answered(page, "Three.")
    expect(page.locator("article")).to_have_count(2)
    assert served.model.prompt() == "<|im_start|>user\nsecond<|im_end|>\n<|im_start|>assistant\n"


def test_conversations_outlast_a_reload_until_deleted(agent, visit):
    page = visit(agent("One.", "Two."))
    say(page, "first")
    answered(page, "One.")
    page.keyboard.press("Control+Shift+O")
    say(page, "second")
    answered(page, "Two.")
    page.reload()
    answered(page, "Two.")
    page.get_by_role("button", name="first", exact=True).click()
    answered(page, "One.")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete: first").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    expect(page.get_by_role("listitem")).to_have_text(["second×"])


def test_the_key_the_model_and_the_settings_reach_the_server(serve, visit):
    first, second = (ScriptedModel.agent(f"I am {name}.", name=name) for name in "ab")
    page = visit(serve(first, second, api_keys=["secret"]))
    expect(page.get_by_label("API key")).to_be_focused()
    page.get_by_label("API key").fill("secret")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Theme").select_option("dark")
    page.get_by_role("button", name="Done").click()
    page.get_by_label("Model").select_option("b")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("b")
    say(page, "Who?")
    answered(page, "I am b.")
    assert second.prompt().startswith("<|im_start|>system\nBe brief.")
    assert second.requests[-1].sampling.temperature == 0.25
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="Settings").click()


def test_an_image_is_sent_and_a_refusal_is_shown(agent, visit):
    page, picture = visit(agent("Unseen.")), io.BytesIO()
    Image.new("RGB", (160, 120), "red").save(picture, "PNG")
    file = {"name": "red.png", "mimeType": "image/png", "buffer": picture.getvalue()}
    page.locator("input[type=file]").set_input_files(file)
    expect(page.get_by_alt_text("Remove red.png")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        say(page, "What is this?")
    image, text = sent.value.post_data_json["messages"][0]["content"]
    assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert text == {"type": "text", "text": "What is this?"}
    expect(page.locator(".assistant .error")).to_contain_text("image")


def test_it_fits_a_phone(agent, visit):
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
    page = visit(agent(RICH), color_scheme="dark", **phone)
    page.get_by_role("textbox", name="Message").fill("How do I sort?")
    page.get_by_role("button", name="Send").tap()
    answered(page, "copies")
    assert page.locator("#scroller").evaluate("e => e.scrollWidth") <= 360
    expect(page.get_by_role("navigation")).to_be_hidden()
    page.get_by_role("button", name="Chats").tap()
    expect(page.get_by_role("button", name="New chat")).to_be_visible()
    page.get_by_role("button", name="Chats").tap()
