"""Every failure is told in a reader's words, and leaves a way on."""

import pytest
from playwright.sync_api import expect

import tokenmill
from tests import tiny
from tests.page.steps import (
    COUNTING,
    answered,
    attach,
    button,
    change_settings,
    export_of,
    failed,
    file,
    import_file,
    notices,
    open_chat,
    picture,
    reopen,
    say,
    talk,
    texts,
)
from tests.scripted import ScriptedModel

pytestmark = pytest.mark.system("chromium")


def test_a_picture_for_a_text_model_blocks_nothing(agent, visit):
    served = agent("One.", "Two.")
    page = visit(served)
    attach(page, picture())
    expect(notices(page)).to_contain_text("cannot see pictures")
    say(page, "What is this?")
    failed(page, "cannot see pictures. Leave “red.png” out, or pick another model.")
    expect(page.get_by_alt_text("red.png")).to_be_visible()
    talk(page, ("plain", "One."))
    assert served.model.prompt() == "<|im_start|>user\nplain<|im_end|>\n<|im_start|>assistant\n"
    expect(page.get_by_role("alert")).to_contain_text("The model does not see this turn.")
    button(page, "Send without it").click()
    answered(page, "Two.")
    expect(texts(page)).to_have_text(["What is this?", "Two."])


def test_a_file_that_the_server_refuses_is_named_and_can_be_taken_out(agent, visit):
    served = agent("Read.")
    page = visit(served)
    attach(page, file("good.txt", "fine"), file("old (1).txt", "café au lait".encode("latin-1")))
    say(page, "Read these")
    alert = failed(page, "“old (1).txt” could not be used. The file is not")
    expect(alert).not_to_contain_text("messages[")
    button(page, "Edit").click()
    button(page, "Remove old (1).txt").click()
    button(page, "Save and send").click()
    answered(page, "Read.")
    assert "fine" in served.model.prompt() and "old" not in served.model.prompt()


def test_a_bad_file_in_a_turn_that_never_got_its_refusal_is_left_out(agent, visit):
    served = agent("Read.")
    page = visit(served)
    page.route("**/chat/completions", lambda route: None, times=1)  # never answered
    attach(page, file("old.txt", "café au lait".encode("latin-1")))
    with page.expect_request("**/chat/completions"):
        say(page, "first")
    page.keyboard.press("Escape")
    talk(page, ("second", "Read."))
    assert "user\n[old.txt: not shown]\n\nfirst\n\nsecond<|im_end|>" in served.model.prompt()


def test_a_chat_outgrows_the_context_in_large_steps_and_shows_it(serve, visit):
    model = ScriptedModel("Noted", context=256, defaults={"truncate": True})  # as by --truncate
    page = visit(serve(model))
    starts = []
    for number in range(18):
        talk(page, (f"Fact {number} is a plain one.", "Noted"))
        starts.append(int(model.prompt().split("Fact ")[1].split()[0]))
    assert starts == sorted(starts) and 1 < len(set(starts)) <= 4
    reopen(page)
    expect(page.locator(".divider")).to_contain_text(f"the {2 * starts[-1]} messages above")
    expect(page.locator(".divider + article")).to_contain_text(f"Fact {starts[-1]} ")
    expect(page.locator(".unseen")).to_have_count(2 * starts[-1])
    used = len(model.requests[-1].prompt) + 3  # "Not", "ed" and the end
    expect(page.locator("#gauge")).to_have_text(f"{used} / 256")


def test_a_message_that_can_never_fit_is_not_sent_again(serve, visit):
    model = ScriptedModel("Noted", context=256)
    page = visit(serve(model))
    talk(page, ("first", "Noted"))
    say(page, "word " * 400)
    failed(page, "This message is too long")
    talk(page, ("short", "Noted"))
    assert "first" in model.prompt() and "word" not in model.prompt()
    assert "assistant\n<|im_end|>" not in model.prompt()
    button(page, "Change the message").click()
    page.get_by_label("Edit message").fill("fewer words")
    page.keyboard.press("Enter")
    expect(texts(page)).to_have_text(["first", "Noted", "fewer words", "Noted"])


def test_an_answer_that_fills_the_context_goes_on_without_old_turns(agent, visit):
    served = agent("Noted.", COUNTING * 3, " the end", context=256)
    page = visit(served)
    talk(page, ("word " * 100, "Noted."), ("count", "the end"))
    assert served.model.prompt().startswith("<|im_start|>user\ncount<|im_end|>")
    expect(texts(page).last).to_contain_text("w0 w1 w2")
    expect(page.locator(".unseen")).to_have_count(2)


def test_a_missing_key_and_a_wrong_one_are_told_apart(serve, visit):
    page = visit(serve("Welcome", api_keys=["open-up"]))
    expect(notices(page)).to_contain_text("This server needs an API key.")
    say(page, "Hi")
    failed(page, "This server needs an API key.")
    for key, said in ("wrong", "That API key is wrong."), ("open–up", "It has the character “–”"):
        button(notices(page), "Enter the key").click()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(notices(page)).to_contain_text(said)
    change_settings(page, key="open-up")
    expect(notices(page)).to_be_empty()
    button(page, "Try again").click()
    answered(page, "Welcome")
    expect(page.locator(".versions:visible")).to_have_count(0)


def test_only_models_that_chat_are_offered(serve, visit, tmp_path):
    embedder = tokenmill.load(tiny.write_folder(tmp_path), weights="f32", pooling="mean")
    page = visit(serve(embedder, ScriptedModel("Hello", name="talker")))
    expect(page.get_by_label("Model").get_by_role("option")).to_have_text(["talker"])
    talk(page, ("Hi", "Hello"))


def test_a_chat_whose_model_is_gone_says_who_will_answer(serve, visit):
    page = visit(serve(ScriptedModel("Hello", name="new")))
    import_file(page, export_of([["Hi", "Hi."]]).replace('"title"', '"model": "old", "title"'))
    open_chat(page, "Hi")
    expect(notices(page)).to_contain_text("This chat's model, old, is not on the server. new will")
    talk(page, ("Still there?", "Hello"))
    expect(notices(page)).to_be_empty()


def test_an_invalid_setting_is_not_kept(agent, visit):
    served = agent("Yes.")
    page = visit(served)
    change_settings(page, top_p="0.5", temperature="0.25")
    button(page, "Settings").click()
    page.get_by_label("Top p").clear()
    page.keyboard.type("15")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Top p: ")
    page.keyboard.press("Escape")
    talk(page, ("Hi", "Yes."))
    sampling = served.model.requests[-1].sampling
    assert (sampling.top_p, sampling.temperature) == (0.5, 0.25)
    button(page, "Settings").click()
    expect(page.get_by_label("Top p")).to_have_value("0.5")


def test_a_file_that_cannot_be_attached_is_named(agent, visit):
    page = visit(agent("Yes."))
    attach(page, file("a.zip", b"PK\3\4\0\0"), file("empty.txt", ""), file("main.ts", "let a"))
    expect(notices(page)).to_contain_text("“a.zip” was not attached: it is not text, a PDF")
    expect(notices(page)).to_contain_text("“empty.txt” was not attached: it is empty.")
    expect(page.locator(".attachment")).to_have_count(1)
