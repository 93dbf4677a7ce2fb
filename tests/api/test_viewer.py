"""The plan's page, in a real browser."""

import os
import shutil

import pytest
import torch

import partitioner
from support import HOSTILE, hostile_plan, mlp, plain_step

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None and "NEEDS_BROWSER" not in os.environ, reason="needs Chromium")
DRAWN = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
INKS = """(id) => {
    const canvas = document.getElementById(id);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return [...new Set(new Uint32Array(data.buffer))].map((c) => [c & 255, (c >> 8) & 255, (c >> 16) & 255].join());
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan, and at the end checks that the page had no error and asked for nothing."""
    faults, context = [], browser.new_context(viewport={"width": 1400, "height": 900}, offline=True)

    def open_page(plan, scheme="light", inline=False):
        path = tmp_path / "plan.html"
        path.write_text(plan._repr_html_()) if inline else plan.save(path)
        page = context.new_page()
        page.emulate_media(color_scheme=scheme)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        page.evaluate(DRAWN)
        return page

    yield open_page
    context.close()
    assert not faults


def details(page):
    return page.inner_text("#details")


def columns(page):
    return int(page.get_attribute("#graph-scroll", "data-columns"))


def test_a_click_gives_the_decision_and_leads_to_the_code(show):
    page = show(hostile_plan())
    page.locator("#graph-canvas").click(
        position=page.evaluate("graph.centre(nodes.find((node) => node.lane === HOST))")
    )
    page.locator("#details button").first.click()
    assert all(
        part in details(page) for part in ("lives in host RAM", "Reason", "Keep it on the device", "__init__.py:")
    )
    page.fill("#search", "layers.1.0 addmm")
    page.press("#search", "Enter")
    page.click("text=Show in the code")
    assert "aten.addmm.default" in page.locator("#code-lines .current").inner_text()


def test_it_works_by_keyboard(show):
    page = show(hostile_plan())
    folded, press = columns(page), page.keyboard.press
    while not page.evaluate("document.activeElement.id === 'graph-scroll'"):
        press("Tab")
    for key in ("ArrowRight", "ArrowRight"):
        press(key)
    assert "Sequential.layers.0" in details(page)
    press("Enter")
    assert columns(page) > folded
    press("Backspace")
    assert columns(page) == folded
    press("/")
    page.keyboard.type("gelu_backward")
    assert page.inner_text("#found").startswith("3 found")
    press("Enter")
    assert details(page).startswith("gelu_backward") and page.inner_text("#found") == "1 of 3"
    press("Shift+Tab")
    press("ArrowRight")
    assert page.is_visible("#charts")
    page.focus("#charts")
    page.evaluate(DRAWN)
    whole = float(page.get_attribute("#charts", "data-seconds"))
    for key in ("ArrowRight", "+"):
        press(key)
    page.evaluate(DRAWN)
    assert "compute" in details(page) and float(page.get_attribute("#charts", "data-seconds")) == pytest.approx(
        whole / 2
    )
    page.press("#next-stall", "Enter")
    assert "The device waits for" in details(page)
    page.click("#tab-syncs")
    assert "__init__.py:" in page.inner_text("#sync-rows")


@pytest.mark.parametrize(("scheme", "page_colour", "device"), [("light", 255, "0,114,178"), ("dark", 20, "86,180,233")])
def test_both_themes_draw_both_sides_and_the_stalls(show, scheme, page_colour, device):
    page = show(hostile_plan(), scheme)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor").startswith(f"rgb({page_colour},")
    host, stall = ("201,133,0", "213,94,0") if scheme == "light" else ("230,159,0", "255,138,61")
    assert {device, host} <= set(page.evaluate(INKS, "graph-canvas"))
    assert {device, host, stall} <= set(page.evaluate(INKS, "overview"))


@pytest.mark.parametrize("inline", [False, True])
def test_names_stay_text_in_a_file_and_in_a_notebook(show, inline):
    page = show(hostile_plan(), inline=inline)
    frame = page.frames[-1]
    assert (frame is not page.main_frame) == inline
    frame.fill("#search", "onerror")
    frame.press("#search", "Enter")
    assert HOSTILE.partition("\n")[0] in details(frame)
    frame.click("#tab-code")
    assert frame.locator("img").count() == 0 and frame.locator("script").count() == 2


@pytest.mark.slow
def test_at_ten_thousand_ops_only_what_is_in_view_is_in_the_page(show):
    with torch.device("meta"):
        model = mlp(640)
    step = partitioner.compile(plain_step(model, torch.optim.AdamW(model.parameters()), clip=1.0), device="virtual")
    plan = step.dry_run(torch.ones(4, 64), torch.ones(4, dtype=torch.long))
    assert sum(kind == "op" for _, kind in plan.to_networkx().nodes(data="kind")) > 10_000
    page = show(plan)
    page.click("#unfold")
    assert columns(page) > 5_000
    page.focus("#graph-scroll")
    for key in ("ArrowRight", "End"):
        page.keyboard.press(key)
    page.click("#tab-code")
    page.evaluate(DRAWN)
    assert page.locator("*").count() < 300


def test_a_call_that_did_nothing(show):
    step = partitioner.compile(lambda: None, device="virtual")
    step()
    page = show(step.plan)
    for tab, target in (("graph", "#graph-scroll"), ("time", "#charts")):
        page.click(f"#tab-{tab}")
        for key in ("ArrowRight", "ArrowDown", "Enter", "End"):
            page.press(target, key)
    assert "Computing" in details(page)
