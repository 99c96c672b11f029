"""Rendering of the HTML reports and the race animation in Chromium."""

from contextlib import contextmanager

import pytest

import minigrad as mg
from minigrad import explain, nn, optim, tabular
from tests.helpers import fit_model, make_bird_table, make_blobs

pytestmark = pytest.mark.slow

MARKUP_NAMES = ["<script>", "</script><script>console.error('ran')</script>", '"><img src=x>']


@contextmanager
def open_page(browser, path, width=1280):
    """Yield a page that displays `path`. On exit, assert that it logged nothing and requested no other resource."""
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    log_messages = []
    request_urls = []
    page.on("console", lambda message: log_messages.append(message.text))
    page.on("pageerror", lambda error: log_messages.append(error.message))
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert log_messages == []
    assert [url for url in request_urls if not url.startswith("data:")] == [path.as_uri()]


@pytest.fixture(scope="module")
def race():
    optimizer_class = type(MARKUP_NAMES[1], (optim.SGD,), {})
    return explain.race("valley", optimizers={optimizer_class: 0.01, "adam": 0.3, "sgd": 0.05}, title=MARKUP_NAMES[0])


def test_report_escapes_names_and_loads_images(browser, tmp_path):
    model = nn.MLP([2, 8, 3])
    X, y = make_blobs()
    X = X[:, :2] * [1, 100]
    options = {"loss": nn.cross_entropy, "optimizer": optim.Adam(model.parameters())}
    history = fit_model(model, (X, y), monitor=True, **options)
    labels = {"class_names": MARKUP_NAMES, "feature_names": MARKUP_NAMES[:2], "title": MARKUP_NAMES[1]}
    explain.report(tmp_path / "report.html", model, X, y, history=history, **options, **labels)

    with open_page(browser, tmp_path / "report.html") as page:
        assert page.locator("th[scope=row]").all_inner_texts() == MARKUP_NAMES
        assert page.title() == page.locator("h1").inner_text() == MARKUP_NAMES[1]
        assert f"Column '{MARKUP_NAMES[1]}' has" in page.locator(".prose").first.inner_text()
        assert page.locator("script").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7


@pytest.fixture(scope="module")
def html_directory(tmp_path_factory, race):
    """A directory with reports on a watched loop over images and on a table with long class names, and a race."""
    directory = tmp_path_factory.mktemp("html")
    (X, y), validation_data = mg.datasets.split_digits()
    model = nn.MLP([64, 16, 10], dropout=0.2, seed=0)
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    with explain.watch(model, optimizer, validation=validation_data) as watcher:
        for start in range(0, 1280, 32):
            nn.cross_entropy(model(X[start : start + 32]), y[start : start + 32]).backward()
            optimizer.step()
    watcher.report(directory / "watched.html")

    table = make_bird_table(300)[["length", "depth"]].set_axis(["w" * 90 + "1", "w" * 90 + "2"], axis=1)
    table["kind"] = ["a_long_class_prefix_" * 4 + str(int(length)) for length in table.iloc[:, 0]]
    tabular.train(table, "kind", report=directory / "table.html", folds=2, layers=[8], epochs=4, optimizer="adam")

    race.save(directory / "race.html")
    return directory


# Returns the document's width, the elements that overflow the viewport or their own box, and the minimum font size in
# pixels, including text in SVG images.
MEASURE_LAYOUT_SCRIPT = """() => {
  document.querySelectorAll("details").forEach(element => element.open = true);
  const visibleElements = [...document.body.querySelectorAll("*")].filter(element => element.getClientRects().length);
  const hasOverflow = element => element.getBoundingClientRect().right > innerWidth + 0.5
    || (element.clientWidth > 0 && element.scrollWidth > element.clientWidth + 1);
  const getFontSize = element => parseFloat(getComputedStyle(element).fontSize) * (element.getScreenCTM?.().a ?? 1);
  const textElements = visibleElements.filter(element => !element.children.length && element.textContent.trim());
  const fontSizes = textElements.map(getFontSize);
  for (const image of [...document.images].filter(element => element.src.startsWith("data:image/svg"))) {
    const svg = atob(image.src.split(",")[1]);
    const scale = image.width / svg.match(/viewBox="0 0 ([\\d.]+)/)[1];
    fontSizes.push(...[...svg.matchAll(/font[^;"]*?([\\d.]+)px/g)].map(match => scale * match[1]));
  }
  const htmlElements = visibleElements.filter(element => element instanceof HTMLElement);
  const overflowingElements = htmlElements.filter(hasOverflow).map(element => element.outerHTML);
  return [document.documentElement.scrollWidth, overflowingElements, Math.min(...fontSizes)];
}"""


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("name", ["watched", "table", "race"])
def test_page_fits_viewport_with_legible_font_size(browser, html_directory, name, width):
    with open_page(browser, html_directory / f"{name}.html", width) as page:
        document_width, overflowing_elements, min_font_size = page.evaluate(MEASURE_LAYOUT_SCRIPT)
        assert (document_width, overflowing_elements) == (width, [])
        assert min_font_size > 10
        if name == "watched":
            assert page.locator(".examples img").count() == 12
            assert page.locator("svg:visible").count() == page.locator(".confusion:visible").count() == 1
        if name == "table":
            assert page.locator(".confusion").is_visible() != page.locator(".matrix-fallback").is_visible()


def test_race_plot_matches_controls_after_back_navigation(browser, html_directory):
    page = browser.new_page(offline=True)
    page.goto((html_directory / "race.html").as_uri())
    page.locator("#slider").fill("7")
    page.locator("#legend input").first.uncheck()
    page.goto("about:blank")
    page.go_back()
    step = page.locator("#slider").input_value()
    page.locator("#step", has_text=f"step {step}").wait_for(timeout=5000)
    assert len(page.locator("polyline").first.get_attribute("points").split()) == int(step) + 1
    assert page.locator("#legend input").first.is_checked() == page.locator("circle").first.is_visible()
    page.close()


def test_race_marks_overflowed_and_out_of_bounds_trajectories(browser, tmp_path):
    race = explain.race("valley", optimizers=[("sgd", {"lr": 1e200}), ("adam", {"lr": 9})], steps=2)
    legend_labels = [text.get_text() for text in race.figure().legends[0].get_texts()]
    assert [label.rpartition(": ")[2] for label in legend_labels] == ["overflowed", "out of bounds"]
    race.save(tmp_path / "race.html")
    with open_page(browser, tmp_path / "race.html") as page:
        for step, expected_counts in ((2, [0, 1, 1]), (0, [2, 0, 0])):
            page.locator("#slider").fill(str(step))
            counts = [page.locator(f"{selector}:visible").count() for selector in ("circle", ".cross", ".diamond")]
            assert counts == expected_counts
            legend_text = page.locator("#legend").inner_text()
            assert ("overflowed" in legend_text) == ("out of bounds" in legend_text) == (step > 0)


def test_race_controls_update_markers_and_objective_values(browser, race, tmp_path):
    race.save(tmp_path / "race.html")
    with open_page(browser, tmp_path / "race.html") as page:
        assert page.locator("h1").inner_text() == MARKUP_NAMES[0]
        assert MARKUP_NAMES[1] in page.locator("#legend").inner_text()
        marker_x = []
        for step in (0, 10, 30, 0):
            page.locator("#slider").fill(str(step))
            assert page.locator(".objective-value").first.inner_text() == f"{race.runs[0].values[step]:.3g}"
            marker_x.append(page.locator("circle").first.bounding_box()["x"])
        assert marker_x[0] == marker_x[3] < marker_x[1]
        x = race.runs[0].path[:, 0]
        expected_ratio = (x[30] - x[0]) / (x[10] - x[0])
        assert (marker_x[2] - marker_x[0]) / (marker_x[1] - marker_x[0]) == pytest.approx(expected_ratio, rel=0.02)

        page.locator("#play").click()
        page.locator("#step", has_not_text="step 0").wait_for()
        page.locator("#legend input").first.uncheck()
        assert not page.locator("circle").first.is_visible()


def test_race_slider_works_in_notebook_iframe(browser, race, tmp_path):
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{race._repr_html_()}", "utf-8")
    with open_page(browser, tmp_path / "notebook.html") as page:
        frame = page.frame_locator("iframe")
        frame.locator("#slider").fill("3")
        assert len(frame.locator("polyline").first.get_attribute("points").split()) == 4
