"""The page, in a real browser."""

import contextlib
import os
import shutil
import signal
import subprocess

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.special import expit

from support.processes import free_port, suspended, wait_for, workers
from umekomi_server import Server

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
EMBED = "team/embed"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def new_page(browser):
    """A test fails if the page throws, or asks another host for anything."""
    faults = []

    def new_page(url, **options):
        page = pages.enter_context(browser.new_page(**{"locale": "en-US"} | options))
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda request: httpx.URL(request.url).host in ("127.0.0.1", "") or faults.append(request.url)
        )
        page.goto(url)
        return page

    with contextlib.ExitStack() as pages:
        yield new_page
    assert not faults


@pytest.fixture
def client(team):
    with team.client(model=EMBED) as client:
        yield client


@pytest.fixture
def page(new_page, team):
    page = new_page(team.http_url)
    page.select_option("#served", EMBED)
    expect(page.locator("#heat")).to_be_visible()
    return page


def expect_cosine(page, client, *texts, **options):
    cosine = f"{client.similarity(*texts, **options):.2f}"
    expect(page.locator("#results:not([inert]) #heat td")).to_have_text(["1.00", cosine, cosine, "1.00"])


def test_it_shows_words_and_similarities_and_keeps_markup_as_text(page, client):
    texts = ["<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>", "猫と鸚鵡"]
    page.fill("#texts", "\n".join(texts))
    page.select_option("#layer", "0")
    page.select_option("#strategy", "REDUCE_MAX")
    expect_cosine(page, client, *texts, pooling_layer=0, pooling_strategy="REDUCE_MAX")
    expect(page.locator("#heat")).to_contain_text(texts[0])
    expect(page.locator("#tokens li").last.locator(".word")).to_have_text(["猫", "と", "鸚鵡"])
    expect(page.locator("#tokens li").last.locator(".unknown").last).to_have_text("鸚鵡")
    expect(page.locator("#workers")).to_contain_text("tokenizer")
    expect(page.locator("#models")).to_contain_text(EMBED)
    expect(page.locator("#users")).to_contain_text("(anyone)")
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_api_link_gives_the_docs_with_replies_described(page):
    page.click("#api")
    page.click("[data-path='/v2/rerank']")
    expect(page.locator(".is-open .responses-table")).to_contain_text("relevance_score")


def test_each_kind_of_model_shows_its_own_results(page, client):
    texts = ["😀猫が走る", "犬と猫"]
    page.fill("#texts", "\n".join(texts))
    page.select_option("#served", "label")
    scores = sorted(client.classify(texts[0], model="label").scores.items(), key=lambda item: -item[1])
    expect(page.locator("#labels li").first.locator("tr")).to_have_text(
        [f"{name}{score:.3f}" for name, score in scores]
    )
    page.select_option("#served", "rank")
    page.fill("#query", "猫")
    ranks = [f"{at + 1}. {text}{expit(score):.3f}" for at, score, text in client.rerank("猫", texts, model="rank")]
    expect(page.locator("#ranking tr")).to_have_text(ranks)
    page.select_option("#served", "tag")
    found = client.tag(texts[0], model="tag")
    marked = texts[0]
    for entity in reversed(found):
        marked = f"{marked[: entity.span[1]]}{entity.label} {entity.score:.2f}{marked[entity.span[1] :]}"
    assert found
    expect(page.locator("#entities li").first).to_have_text(marked)
    page.select_option("#served", "splade")
    heaviest = client.encode_sparse(texts[0], model="splade")
    expect(page.locator("#terms .chip").first).to_contain_text(heaviest.tokens[heaviest.weights.argmax()])


def test_a_tap_or_the_tab_key_shows_a_words_reading(new_page, team):
    page = new_page(team.http_url, has_touch=True)
    page.fill("#texts", "猫が走った")
    expect(page.locator(".word")).to_have_text(["猫", "が", "走っ", "た"])
    page.locator(".word").nth(1).tap()
    expect(page.locator(".about")).to_contain_text("助詞")
    page.keyboard.press("Tab")
    expect(page.locator(".about")).to_have_text("走っ: reading ハシッ, lemma 走る, part of speech 動詞")


def test_going_back_shows_the_results_of_the_inputs_that_come_back(page, client):
    page.fill("#texts", "猫\n犬が走る")
    expect_cosine(page, client, "猫", "犬が走る")
    page.click("#api")
    page.go_back()
    expect(page.locator("#texts")).to_have_value("猫\n犬が走る")
    expect(page.locator("#results:not([inert]) .word")).to_have_text(["猫", "犬", "が", "走る"])


def test_old_results_are_marked_during_a_slow_request_and_gone_after_an_error(page, client):
    with suspended(*(worker["pid"] for worker in workers(client, "model"))):
        page.fill("#texts", "猫\n犬")
        assert page.locator("#results[inert]").count() == 1
        expect(page.locator("#progress")).to_have_text("Working…")
    expect_cosine(page, client, "猫", "犬")
    page.select_option("#layer", "0")
    page.select_option("#strategy", "CLS_POOLED")
    expect(page.locator("#error")).to_contain_text("reads the last layer alone")
    expect(page.locator("#results")).to_be_empty()


def test_it_says_what_has_stopped_and_recovers_with_the_model_that_comes_back(new_page, tiny, team_models):
    port = free_port()
    with Server(tiny.folder, precision="float32", http_port=port) as server, server.client() as client:
        page = new_page(server.http_url)
        page.fill("#texts", "猫\n犬")
        page.select_option("#layer", "0")
        expect_cosine(page, client, "猫", "犬", pooling_layer=0)
        killed = workers(client, "model")[0]["pid"]
        os.kill(killed, signal.SIGKILL)
        with suspended(wait_for(lambda: (pid := workers(client, "model")[0]["pid"]) != killed and pid)):
            expect(page.locator("#notice")).to_contain_text("The model worker")
            expect(page.locator("#notice")).to_contain_text(workers(client, "model")[0]["last_failure"])
        expect(page.locator("#notice")).to_be_hidden()
        expect_cosine(page, client, "猫", "犬", pooling_layer=0)
    expect(page.locator("#notice")).to_contain_text("doesn't answer")
    expect(page.locator("#results")).to_be_empty()
    expect(page.locator("#workers")).to_be_hidden()
    with Server(team_models[EMBED], precision="float32", http_port=port) as server, server.client() as client:
        expect_cosine(page, client, "猫", "犬")
        expect(page.locator("#layer")).to_have_value("")
        expect(page.locator("#notice, #error")).to_have_text(["", ""])


def test_a_wrong_key_is_told_from_no_key(new_page, tiny, tmp_path):
    with Server(tiny.folder, http_port=0, auth=True, key_file=tmp_path / "key") as server:
        page = new_page(server.http_url)
        expect(page.locator("#notice")).to_have_text("This server needs a key.")
        for key, said in [
            ("wrong", "The key is wrong."),
            ("ｗｒｏｎｇ", "The key is wrong: a key has only half-width"),
        ]:
            page.fill("#key", key)
            expect(page.locator("#notice")).to_contain_text(said)
        page.fill("#key", server.bearer_key)
        expect(page.locator("#heat")).to_be_visible()
        expect(page.locator("#notice")).to_be_hidden()


def test_a_phone_in_japanese_shows_the_numbers_a_legend_and_the_closest_pair(new_page, team, client):
    texts = ["駅前の広場で赤い傘を差した女性が立っている。", "猫", "犬", "猫が走る", "東京"]
    page = new_page(team.http_url, locale="ja-JP", viewport={"width": 360, "height": 740})
    page.select_option("#served", EMBED)
    page.fill("#texts", "\n".join(texts))
    cosines = client.similarity(texts)
    _, *pair = max((cosines[first, second], first, second) for second in range(5) for first in range(second))
    expect(page.locator("#closest b")).to_have_text([f"{at + 1}. {texts[at]}" for at in pair])
    expect(page.locator("#legend")).to_contain_text("似ている")
    last = page.locator("#heat td").last.bounding_box()
    assert last["x"] + last["width"] <= 360 == page.evaluate("document.documentElement.scrollWidth")
    page.click("#language")
    expect(page.locator("#legend")).to_contain_text("more alike")


@pytest.mark.skipif(not shutil.which("haproxy"), reason="needs haproxy")
@pytest.mark.parametrize("path", ["/tools/bert/", "/tools/bert"])
def test_it_all_works_under_a_proxys_path(new_page, team, tmp_path, path):
    port, behind = free_port(), team.http_url.removeprefix("http://")
    (tmp_path / "haproxy.cfg").write_text(f"""
listen umekomi
    mode http
    bind 127.0.0.1:{port}
    http-request deny unless {{ path_beg /tools/bert }}
    http-request replace-path /tools/bert/?(.*) /\\1
    http-request set-header Host {behind}
    server one {behind}
""")
    with subprocess.Popen(["haproxy", "-q", "-f", tmp_path / "haproxy.cfg"]) as proxy, contextlib.ExitStack() as stack:
        stack.callback(proxy.kill)
        url = f"http://127.0.0.1:{port}{path}"
        httpx.Client(transport=httpx.HTTPTransport(retries=8)).get(url)
        page = new_page(url)
        expect(page.locator("#labels")).to_be_visible()
        page.click("#api")
        page.click("[data-path='/health']")
        page.click(".try-out__btn")
        page.click(".execute")
        expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')
