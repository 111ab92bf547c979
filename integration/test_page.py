"""The live page, in headless Chromium, against real servers of a tiny model."""

import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from replies import scripted
from serving import chunks, serve_command, serving, wait_until
from tiny_models import self_drafting, with_chat_template, write_model

ROOT = Path(__file__).parents[1]
KEY = "sécret"
ENDLESS = {"ignore_eos": True}  # so that a reply has as many tokens as were asked for
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PATIENCE_MILLISECONDS = 30_000
STALLING_PROCESSOR = """
import time

lengths = []

def stall(request_id, logits, token_ids, *_):
    lengths.append(len(token_ids[0]))
    if lengths[-1] > lengths[0] + 8:
        time.sleep(600)
"""

expect.set_options(timeout=PATIENCE_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        reason = "The live page's tests need chromium on the PATH. On Debian: apt-get install chromium"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    """A new tab. A script's error, or a breach of the content security policy, fails its test."""
    problems = []
    with browser.new_context() as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("console", lambda line: problems.extend(re.findall(".*(?:Security Policy|Trusted).*", line.text)))
        yield tab
    assert problems == []


@pytest.fixture(scope="module")
def model(browser, tmp_path_factory):
    return with_chat_template(write_model(tmp_path_factory.mktemp("page") / "tiny"))


@pytest.fixture(scope="module")
def server(model):
    """A server whose model drafts for itself, three tokens a step."""
    with serving(model, speculative_config=self_drafting(3, model)) as clients:
        yield clients


@pytest.fixture(scope="module")
def locked_server(model):
    """A server with an API key, and without a drafter."""
    with serving(model, {"api_key": KEY}) as clients:
        yield clients


def visit(page, url, fields=ENDLESS, plain_fields=()):
    """Opens the page, and returns a list that gains the body of each chat request that the page sends.

    On its way to the server, every such request gains `fields`, and one without speculation `plain_fields` too.
    """
    bodies = []

    def add_fields(route):
        body = route.request.post_data_json
        bodies.append(body)
        own_fields = dict(plain_fields) if body.get("max_draft_len") == 0 else {}
        route.fallback(post_data=body | fields | own_fields)

    page.route("**/v1/chat/completions", add_fields)
    page.goto(url)
    return bodies


def send(page, text, section="#chat", max_tokens=24):
    page.locator(section).get_by_label("Max tokens").fill(str(max_tokens))
    page.locator(f"{section} textarea").fill(text)
    page.keyboard.press("Enter")


def send_and_wait(page, text, **options):
    send(page, text, **options)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


@pytest.fixture
def stalling(server):
    """Yields the fields of a request whose reply stalls after a few tokens, and the event that lets it go on."""
    release = threading.Event()
    lengths = []

    def stall(request_id, logits, token_ids, *_):
        lengths.append(len(token_ids[0]))
        if lengths[-1] > lengths[0] + 8:
            release.wait()

    server.service.args.logits_processors["stall"] = stall
    yield ENDLESS | {"logits_processors": ["stall"]}, release
    release.set()
    wait_until(lambda: server.service.executor.status().num_running == 0)


# The chat.


def test_a_chat_colours_the_accepted_drafts_and_keeps_its_history(page, server):
    bodies = visit(page, server.url)
    send_and_wait(page, "tea?")
    answer = server.chat("tea?", temperature=0, max_tokens=24, **ENDLESS).json()["choices"][0]["message"]["content"]
    assert page.locator(".answer").text_content() == answer
    assert 0 < len("".join(page.locator(".answer mark").all_text_contents())) < len(answer)
    expect(page.locator(".turn .note")).to_have_text(re.compile(r"24 tokens .*% from drafts · reached the limit"))

    send_and_wait(page, "more")
    assert [message["content"] for message in bodies[1]["messages"]] == ["tea?", answer, "more"]

    page.get_by_role("button", name="New chat").click()
    send_and_wait(page, "anew")
    assert bodies[2]["messages"] == [{"role": "user", "content": "anew"}]
    expect(page.locator(".turn")).to_have_count(1)


def test_the_colours_count_characters_as_the_server_does(page, server):
    text = "😀😀 tea 🍵 and 寿司 😀 to go, " * 3
    fields = scripted(server, text) | {"prediction": {"content": text}}
    visit(page, server.url, fields)
    send_and_wait(page, "emoji", max_tokens=200)

    stream = server.chat("emoji", temperature=0, max_tokens=200, stream=True, return_token_ids=True, **fields)
    choices = [chunk["choices"][0] for chunk in chunks(stream)[1:]]
    accepted = [choice["delta"].get("content", "")[: choice["accepted_text_length"]] for choice in choices]
    assert "😀" in "".join(accepted)
    assert page.locator(".answer mark").all_text_contents() == [piece for piece in accepted if piece]
    assert page.locator(".answer").text_content() == text


def test_markup_stays_text(page, server):
    markup = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b> &amp;'
    visit(page, server.url, scripted(server, markup) | {"prediction": {"content": markup}})
    send_and_wait(page, markup, max_tokens=200)
    send_and_wait(page, markup, section="#race", max_tokens=200)
    assert page.locator(".text").all_text_contents() == [markup] * 4
    assert page.locator(".text :not(mark)").count() == 0
    assert page.title() == "spec_exec"


def test_reasoning_is_set_apart_and_left_out_of_the_history(page, model):
    with serving(model, reasoning_parser="qwen3") as server:
        bodies = visit(page, server.url, scripted(server, "<think>Hmm.</think>Yes."))
        send_and_wait(page, "tea?", max_tokens=50)
        assert page.locator(".thought").all_text_contents() == ["Hmm."]
        send_and_wait(page, "more", max_tokens=1)
        assert bodies[1]["messages"][1] == {"role": "assistant", "content": "Yes."}
        page.close()


def test_a_refused_request_shows_why_and_returns_the_message(page, server):
    bodies = visit(page, server.url)
    too_long = "x" * 600
    send_and_wait(page, too_long)
    expect(page.locator("#chat .error")).to_contain_text("maximum context length is 512")
    expect(page.get_by_label("Message")).to_have_value(too_long)
    expect(page.locator(".turn")).to_have_count(0)

    send_and_wait(page, "short")
    assert bodies[1]["messages"] == [{"role": "user", "content": "short"}]
    expect(page.locator("#chat .error")).to_be_empty()


def test_an_error_in_the_stream_is_shown(page, server):
    def fail(*_):
        raise ValueError("<b>no logits today</b>")

    server.service.args.logits_processors["fail"] = fail
    visit(page, server.url, {"logits_processors": ["fail"]})
    send(page, "tea?")
    expect(page.locator("#chat .error")).to_contain_text("<b>no logits today</b>")


def test_escape_stops_a_reply_and_nothing_else_starts_meanwhile(page, server, stalling):
    fields, _ = stalling
    bodies = visit(page, server.url, fields)
    send(page, "tea?")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.get_by_role("button", name="Race")).to_be_disabled()
    send(page, "race", section="#race")

    with page.expect_event("requestfailed"):
        page.keyboard.press("Escape")
    expect(page.locator(".turn .note")).to_contain_text("cut short")
    expect(page.get_by_role("button", name="Race")).to_be_enabled()
    expect(page.locator("#chat .error")).to_be_empty()
    assert len(bodies) == 1


# The race.


def test_a_race_runs_in_turn_with_nothing_cached_and_finds_the_same_tokens(page, server, stalling):
    fields, release = stalling
    bodies = visit(page, server.url, fields)
    for count in 2, 4:
        send(page, "a prompt that is long enough to fill a page of the cache " * 2, section="#race")
        if not release.is_set():
            expect(page.locator("#speculative-lane .text")).not_to_be_empty()
            assert len(bodies) == 1
            release.set()
        expect(page.locator("#verdict")).to_contain_text("Identical tokens: 24 of 24")
        assert len({body["cache_salt"] for body in bodies}) == count

    assert [body.get("max_draft_len") for body in bodies] == [None, 0, None, 0]
    assert page.locator("#speculative-lane mark").count() > 0
    assert page.locator("#plain-lane mark").count() == 0
    expect(page.locator("#verdict")).not_to_contain_text("Other requests")


def test_a_race_says_where_the_tokens_differ(page, server):
    visit(page, server.url, scripted(server, "abcdef"), plain_fields=scripted(server, "abcxyz"))
    send(page, "tea?", section="#race")
    expect(page.locator("#verdict")).to_contain_text("The tokens differ from token 4")
    expect(page.locator("#verdict")).not_to_contain_text("Identical")


@pytest.mark.parametrize(
    ("speculative", "stats", "finding"),
    [
        ({}, {}, "2.50× as fast after the first token, and 2.00× overall"),  # noqa: RUF001
        ({"tokensPerSecond": 8}, {}, "0.80× as fast: no gain"),  # noqa: RUF001
        ({"tokensPerSecond": None}, {}, "too short to time"),
        ({"tokenIds": [7] * 5}, {}, "too short to time"),
        ({"tokenIds": [7] * 19}, {}, "differ from token 20"),
        ({"speculation": {"total_draft_tokens": 0}}, {}, "Nothing was drafted"),
        ({}, {"generated_tokens": 41}, "Other requests ran"),
        ({}, {"drafter_always_runs": True}, "in the plain run too"),
    ],
)
def test_the_verdict(page, server, speculative, stats, finding):
    plain = {"tokenIds": [7] * 20, "tokensPerSecond": 10, "seconds": 3}
    faster = {"tokensPerSecond": 25, "seconds": 1.5, "speculation": {"total_draft_tokens": 9}}
    speculative = plain | faster | speculative
    arguments = [speculative, plain, {"generated_tokens": 0}, {"mode": "SA", "generated_tokens": 40} | stats]
    page.goto(f"{server.url}/page/icon.svg")  # any document of the server's may import its scripts
    findings = page.evaluate("async (values) => (await import('./verdict.js')).judge(...values)", arguments)
    assert finding in " ".join(each["text"] for each in findings)


# The plots.


def test_the_plots_follow_the_server(page, server):
    visit(page, server.url)
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.locator("#drafter")).to_contain_text("Draft_Target")
    send_and_wait(page, "tea?")
    expect(page.locator("#draft-length .line").first).to_be_attached()
    expect(page.locator("#throughput .plot")).to_have_attribute("aria-label", re.compile(r"is (?!0\.0)\d"))
    expect(page.locator("#acceptance rect.accepted").nth(2)).to_be_visible()
    expect(page.locator("#kv-cache .reading")).to_have_text(re.compile(r"\d+ of [1-9]\d* pages"))
    assert not re.search("NaN|Infinity|undefined", page.locator("#plots").inner_html())


def test_the_plots_show_what_happened_between_readings_and_start_anew_after_a_restart(page, server):
    idle = server.http.get("/stats").json()
    idle |= {"uptime_seconds": 100, "generated_tokens": 1000, "decoding_rounds": 10}
    idle |= {"drafted_by_position": [10, 10], "accepted_by_position": [10, 0], "kv_pages_total": 200}
    busy = idle | {"uptime_seconds": 102, "generated_tokens": 1050, "decoding_rounds": 30, "kv_pages_used": 50}
    busy |= {"drafted_by_position": [30, 20], "accepted_by_position": [24, 12]}
    page.route("**/stats", lambda route: None)  # the page's own request is left waiting
    page.goto(server.url)

    show = "async (readings) => readings.forEach((await import('./page/dashboard.js')).showStats)"
    page.evaluate(show, [idle, busy])
    readings = page.locator(".reading").all_text_contents()
    assert readings == ["25.0 tokens/s", "2.20 tokens", "1.5 a step", "50 of 200 pages"]
    expect(page.locator("#acceptance .plot")).to_have_attribute("aria-label", re.compile("80%, 40%"))
    page.evaluate(show, [idle | {"uptime_seconds": 3, "generated_tokens": 0}])
    assert page.locator(".line").count() == 0


# The connection.


def test_the_api_key_and_a_server_without_a_drafter(page, locked_server):
    visit(page, locked_server.url)
    enter_key(page, "wrong 寿司")
    expect(page.locator("#key-note")).to_have_text("The server refused that key.")
    expect(page.locator("#model")).to_be_empty()
    enter_key(page, KEY)
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#key-form")).to_be_hidden()

    page.reload()
    expect(page.locator("#drafter")).to_have_text("no drafter")
    assert page.url == f"{locked_server.url}/"
    send(page, "tea?", section="#race")
    expect(page.locator("#verdict")).to_contain_text("Nothing drafts on this server")
    expect(page.locator("#verdict")).not_to_contain_text("as fast")


def test_a_server_that_is_killed_in_the_middle_of_a_reply(page, model, tmp_path, monkeypatch):
    (tmp_path / "hooks.py").write_text(STALLING_PROCESSOR)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serve_command(tmp_path, model, "--logits_processor", "stall=hooks:stall") as server:
        visit(page, server.url, ENDLESS | {"logits_processors": ["stall"]})
        send(page, "tea?")
        expect(page.locator(".answer")).not_to_be_empty()
        server.process.kill()
        expect(page.locator("#chat .error")).to_contain_text("The connection to the server was lost")
        expect(page.locator(".turn .note")).to_contain_text("cut short")
        expect(page.locator("#connection")).to_have_text("Offline, retrying")

        send(page, "still there?")
        expect(page.locator("#chat .error")).to_have_text("The server cannot be reached.")
        expect(page.get_by_label("Message")).to_have_value("still there?")


def test_the_page_reconnects_by_itself(page, server):
    visit(page, server.url)
    page.context.set_offline(True)
    expect(page.locator("#connection")).to_have_text("Offline, retrying")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_have_text("Live")


def test_behind_a_path_prefix(page, server):
    prefix = f"{server.url}/models/tiny"
    requested = []

    def strip_prefix(route):
        requested.append(route.request.url)
        route.continue_(url=route.request.url.replace(prefix, server.url))

    page.route("**", strip_prefix)
    visit(page, f"{prefix}/")
    send_and_wait(page, "tea?")
    expect(page.locator(".turn .note")).to_contain_text("24 tokens")
    expect(page.locator("#connection")).to_have_text("Live")
    assert [url for url in requested if not url.startswith(f"{prefix}/")] == []


# Keyboards, phones and the dark.


def test_by_keyboard_alone(page, server):
    def tab_to(target):
        for _ in range(20):
            page.keyboard.press("Tab")
            if target.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail(f"The Tab key does not reach {target}.")

    bodies = visit(page, server.url, ENDLESS | {"max_tokens": 8})
    tab_to(page.get_by_label("Message"))
    for key in "a", "Shift+Enter", "b", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert bodies[0]["messages"][0]["content"] == "a\nb"

    tab_to(page.get_by_role("button", name="Race"))
    page.keyboard.press("Space")
    expect(page.locator("#verdict")).to_contain_text("Identical tokens")
    expect(page.get_by_role("button", name="Race")).to_be_focused()


def test_on_a_phone_in_the_dark(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    visit(page, server.url)
    send_and_wait(page, "w" * 100, max_tokens=60)
    send_and_wait(page, "tea?", section="#race", max_tokens=60)
    too_wide = "(elements) => elements.filter((each) => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, .card, .scrolls").evaluate_all(too_wide) == 0
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert all(int(channel) < 50 for channel in re.findall(r"\d+", background))


# The package.


def test_the_wheel_holds_the_page(tmp_path):
    for folder in "spec_exec", "samplers", "modes":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    environment = os.environ | {"SPEC_EXEC_SKIP_EXTENSION": "1"}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, env=environment, check=True)

    wanted = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("spec_exec/serve/page/static/*")}
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert wanted <= set(wheel.namelist())
