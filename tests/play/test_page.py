"""End-to-end tests of the playground's page, in Chromium, against a real server."""

import re
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import minigrad as mg
from minigrad import nn
from tests.helpers import make_bird_table, run_python
from tests.play.helpers import CUSTOM_OPTIMIZERS_SOURCE, INJECTION_STRINGS, make_injection_table, run_server

pytestmark = pytest.mark.slow

expect.set_options(timeout=60_000)  # allows for kernel compilation

# Stores the latest WebSocket in `window.socket`, so that a test can close it.
EXPOSE_SOCKET_JS = """window.WebSocket = class extends WebSocket {
  constructor(url) {
    super(url);
    window.socket = this;
  }
}"""
GET_PIXEL_JS = """(canvas, [x, y]) => {
  return [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data];
}"""
CREATE_DATA_TRANSFER_JS = """([name, text]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], name));
  return dataTransfer;
}"""
AUDIT_LAYOUT_JS = """() => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  const elements = [...document.body.querySelectorAll("*")].filter(element => element.getClientRects().length);
  const controls = elements.filter(element => element.matches("input, select, textarea"));
  const getHtml = element => element.outerHTML;
  return {
    overflowingElements: elements.filter(element => element.getBoundingClientRect().right > innerWidth + 0.5)
      .map(getHtml),
    minFontSize: Math.min(...elements.map(element => parseFloat(getComputedStyle(element).fontSize))),
    unlabeledControls: controls.filter(control => !control.labels.length && !control.ariaLabel).map(getHtml),
  };
}"""


class PlaygroundTab:
    """A page object for one browser tab. Indexing it with a selector returns a locator."""

    def __init__(self, page):
        self.page = page

    def __getitem__(self, selector):
        return self.page.locator(selector)

    @property
    def step(self):
        """The displayed step."""
        return int(self["#current-step"].inner_text().replace(",", ""))

    @property
    def metrics(self):
        """Four strings per trainer: training loss, training accuracy or RMSE, and the same for the test set."""
        return self[".metrics b"].all_inner_texts()

    @property
    def weight_values(self):
        """The displayed values of the selected weight, by name."""
        return dict(zip(self["dt"].all_inner_texts(), map(float, self["dd"].all_inner_texts()), strict=True))

    def wait_for_frame(self):
        """Wait until the page has rendered a frame that reflects its latest command, and return this tab."""
        self.page.wait_for_selector("body:is([data-state=paused], [data-state=playing])")
        return self

    def wait_for_step(self, step):
        """Wait until the displayed step is at least `step`."""
        for _ in range(4000):
            if self.step >= step:
                return
            self.page.wait_for_timeout(30)
        pytest.fail(f"timed out waiting for step {step}; the run is at step {self.step}")

    def click(self, selector, **options):
        """Click an element, and wait for the resulting frame."""
        self[selector].click(**options)
        self.wait_for_frame()

    def set_field(self, name, text):
        """Set the form field `name`, and wait for the resulting frame."""
        field = self[f"[name='{name}']"]
        if field.evaluate("field => field.tagName") == "SELECT":
            field.select_option(text)
        else:
            field.fill(text)
            field.press("Enter")
        self.wait_for_frame()

    def set_slider(self, selector, value):
        """Set a range input, and wait for the resulting frame."""
        self[selector].fill(str(value))
        self.wait_for_frame()

    def drop_file(self, name, text):
        """Simulate dropping a file with the content `text` on the page."""
        data_transfer = self.page.evaluate_handle(CREATE_DATA_TRANSFER_JS, [name, text])
        self["body"].dispatch_event("drop", {"dataTransfer": data_transfer})

    def run_steps(self, min_step_count):
        """Play for at least `min_step_count` steps, and pause."""
        self.set_slider("#speed", 10)
        target_step = self.step + min_step_count
        self.click("#play")
        self.wait_for_step(target_step)
        self.click("#play")

    def download_file(self, selector, path):
        """Click a download button, save the file to `path`, and return `path`."""
        with self.page.expect_download() as download:
            self.click(selector)
        download.value.save_as(path)
        return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server process that also provides the custom optimizers."""
    source_file = tmp_path_factory.mktemp("play") / "custom.py"
    source_file.write_text(CUSTOM_OPTIMIZERS_SOURCE)
    with run_server("--no-browser", "--port", 0, "--with", source_file) as process:
        yield process


@pytest.fixture
def open_tab(browser, server):
    """A function that opens a tab. The teardown checks that no tab logged an error or contacted another host."""
    errors = []
    requested_hosts = set()

    def record_console_error(message):
        if message.type == "error" and "403" not in message.text:
            errors.append(message.text)

    def create_tab(fragment="", url=server.url):
        page = context.new_page()
        page.goto(f"{url}#{fragment}" if fragment else url)
        return PlaygroundTab(page).wait_for_frame()

    context = browser.new_context(viewport={"width": 1280, "height": 900})
    context.set_default_timeout(120_000)
    context.add_init_script(EXPOSE_SOCKET_JS)
    context.on("weberror", lambda error: errors.append(error.error.stack))
    context.on("console", record_console_error)
    context.on("request", lambda request: requested_hosts.add(urlsplit(request.url).hostname))
    yield create_tab
    context.close()
    assert (errors, requested_hosts) == ([], {"127.0.0.1"})


def test_toolbar_steps_plays_resets_and_sets_speed(open_tab):
    tab = open_tab()
    initial_metrics = tab.metrics
    assert (tab["#question"].inner_text(), tab.step) == ("Can a small network classify a spiral?", 0)
    tab.click("#step")
    assert tab.step == 1
    assert tab.metrics != initial_metrics
    tab.run_steps(600)
    assert float(tab.metrics[3].rstrip("%")) > 97

    tab.click("#play")
    tab.set_field("optimizer.lr", "0")  # freezes the weights while the run continues
    frozen_metrics = tab.metrics
    freeze_step = tab.step
    tab.wait_for_step(freeze_step + 50)
    assert tab.metrics == frozen_metrics
    assert freeze_step > 600
    tab.click("#reset")
    assert (tab.step, tab.metrics, tab["#play"].inner_text()) == (0, initial_metrics, "Play")
    for speed_index, expected_text in ((0, "1 step/s"), (tab["#speed"].get_attribute("max"), "unlimited")):
        tab.set_slider("#speed", speed_index)
        assert tab["#speed-value"].inner_text() == expected_text


def test_page_renders_every_plot_type(open_tab):
    tab = open_tab("data=circles&noise=0")
    tab.run_steps(300)
    center_red, _, center_blue, _ = tab["figure > canvas"].evaluate(GET_PIXEL_JS, [0.5, 0.5])
    corner_red, _, corner_blue, _ = tab["figure > canvas"].evaluate(GET_PIXEL_JS, [0.97, 0.97])
    assert center_red - center_blue > 40  # the inner class is orange
    assert corner_blue - corner_red > 40  # the outer class is blue
    weights_image = tab["#network"].evaluate("canvas => canvas.toDataURL()")
    tab.click("#gradients")
    assert tab["#network"].evaluate("canvas => canvas.toDataURL()") != weights_image

    tab.set_field("data", "digits")
    tab.run_steps(100)
    counts = np.reshape([int(text.replace("·", "0")) for text in tab[".confusion td"].all_inner_texts()], (10, 10))
    _, (_, y_test) = mg.datasets.split_digits()
    assert counts.sum(axis=1).tolist() == np.bincount(y_test).tolist()
    assert f"{counts.trace() / counts.sum():.1%}" == tab.metrics[3]
    assert tab[".worst-examples li"].count() == 6
    tab.set_field("data", "curve")
    assert tab["figcaption h2"].inner_text() == "Fitted curve"
    tab.drop_file("animals.csv", make_bird_table()[["length", "depth", "mass"]].to_csv(index=False))
    expect(tab["figcaption h2"]).to_have_text("Residuals on the test set")
    assert tab[".worst-examples tbody tr"].count() == 6


def test_weight_panel_shows_adam_update_of_clicked_weight(open_tab):
    tab = open_tab("layers=4")
    tab.click("#step")
    bounds = tab["#network"].bounding_box()
    tab.click("#network", position={"x": 0.65 * bounds["width"], "y": bounds["height"] / 2})
    assert tab["#weight-title"].inner_text().startswith("2.weight[")
    bounds = tab["#weight-matrix"].bounding_box()
    tab.click("#weight-matrix", position={"x": 0.9 * bounds["width"], "y": 0.8 * bounds["height"]})
    assert tab["#weight-title"].inner_text() == "2.bias[1] in the next step, number 2"

    previous_values = tab.weight_values
    tab.click("#step")
    values = tab.weight_values
    assert values["weight"] == previous_values["weight − step"]
    assert values["m"] == pytest.approx(0.9 * previous_values["m"] + 0.1 * values["gradient"], rel=2e-3)
    assert values["V"] == pytest.approx(0.999 * previous_values["V"] + 0.001 * values["gradient"] ** 2, rel=2e-3)
    expected_step = 0.01 * values["m"] / (1 - 0.9**3) / (values["V"] / (1 - 0.999**3)) ** 0.5
    assert values["step"] == pytest.approx(expected_step, rel=2e-3)
    assert re.search(r"m = beta1 \* m \+ \(1 - beta1\) \* g\s+= 0\.9 \* ", tab["#equations"].inner_text())


def test_timeline_seeks_and_exports_match_displayed_loss(open_tab, tmp_path):
    tab = open_tab()
    tab.click("#step")
    first_step_metrics = tab.metrics
    tab.run_steps(200)
    last_step_metrics = tab.metrics
    last_index = int(tab["#timeline"].get_attribute("max"))
    tab.set_slider("#timeline", 1)
    assert (tab.step, tab.metrics) == (1, first_step_metrics)
    tab.set_slider("#timeline", last_index)
    assert tab.metrics == last_step_metrics
    tab.set_slider("#timeline", last_index // 2)
    tab.set_field("optimizer", "SGD")
    tab.run_steps(50)
    tab.set_field("optimizer.lr", "0.02")
    tab.click("#step")

    script_path = tab.download_file("#export-script", tmp_path / "run.py")
    assert script_path.read_text().count("\ntrain_model(") == 3
    assert (
        run_python(script_path, cwd=tmp_path).stdout == f"training loss {tab.metrics[0]}\ntest loss {tab.metrics[2]}\n"
    )
    model = nn.MLP([2, 16, 16, 2])
    mg.load(tab.download_file("#export-model", tmp_path / "model.safetensors"), model)
    X, y = mg.datasets.spiral(300, noise=0.06)
    assert f"{nn.cross_entropy(model(X), y).item():#.4g}" == tab.metrics[0]


def test_page_compares_builtin_and_custom_optimizer(open_tab):
    tab = open_tab()
    tab.set_field("rival", "DecayedSGD (custom.py)")
    assert tab["figcaption h2"].all_inner_texts() == ["Adam", "DecayedSGD"]
    assert tab.metrics[:4] == tab.metrics[4:]
    tab.run_steps(400)
    assert float(tab.metrics[0]) < float(tab.metrics[4]) / 2
    tab.click("[name=trainer][value='1']")
    assert "self.decay * w - self.lr * g" in tab["#equations"].inner_text()


def test_experiment_button_starts_run_and_shows_finding(open_tab):
    tab = open_tab()
    assert tab["#experiments button"].count() == 8
    tab.click("[data-experiment=dead_units]")
    assert tab["#question"].inner_text().endswith("never activates recover?")
    expect(tab["#findings summary"].first).to_have_text("Dead units")
    assert (tab["#first-finding"].inner_text(), tab["#play"].inner_text()) == ("Dead units", "Pause")
    tab.set_field("start", "random")
    expect(tab["#findings"]).to_contain_text("No problems found up to step")


def test_link_contains_config_but_no_token(open_tab, server, browser):
    tab = open_tab()
    for name, text in {"data": "moons", "noise": "0.3", "layers": "5 3", "rival": "SGD", "rival.lr": "0.07"}.items():
        tab.set_field(name, text)
    tab.click("#step")
    link = tab["#link"].input_value()
    assert urlsplit(server.url).query.removeprefix("token=") not in link
    second_tab = open_tab(url=link)
    second_tab.click("#step")
    assert (second_tab.metrics, second_tab["#link"].input_value()) == (tab.metrics, link)

    with browser.new_page() as unauthenticated_page:
        assert unauthenticated_page.goto(link).status == 403
        assert "has no valid access token" in unauthenticated_page.inner_text("h1")


def test_disconnect_and_reload_pause_and_preserve_run(open_tab):
    tab = open_tab()
    second_tab = open_tab("data=xor")
    second_tab.click("#step")
    second_tab_metrics = second_tab.metrics
    tab.click("#play")
    tab.wait_for_step(40)
    tab.page.evaluate("() => socket.close()")
    expect(tab["#status"]).to_contain_text("connection was lost")
    expect(tab["#play"]).to_have_text("Play")
    paused_step = tab.step
    paused_metrics = tab.metrics
    tab.page.reload()
    tab.wait_for_frame()
    assert (tab.step, tab.metrics) == (paused_step, paused_metrics)
    assert paused_step >= 40
    tab.click("#step")
    assert (tab.step, second_tab.step, second_tab.metrics) == (paused_step + 1, 1, second_tab_metrics)


def test_errors_and_divergence_show_alert_and_preserve_run(open_tab):
    tab = open_tab("data=curve&optimizer=SGD&optimizer.lr=0.01")
    alert_message = tab["#alert-message"]
    tab.run_steps(50)
    expected_state = (tab.step, tab.metrics)
    tab.set_field("layers", "9999")
    assert "from 1 to 256" in alert_message.inner_text()
    assert tab["[name=layers]"].input_value() == "16, 16"
    tab["[name=seed]"].fill("x")
    tab.click("#export-model", delay=200)  # the click submits the field first, and must not hide the field's error
    assert "seed must be" in alert_message.inner_text()
    assert alert_message.is_visible()
    tab.drop_file("bad.csv", "a,b\n1,2,3\n")
    expect(alert_message).to_contain_text("beyond the header")
    tab["#file-input"].set_input_files({"name": "big.csv", "mimeType": "text/csv", "buffer": bytes(11 * 10**6)})
    expect(alert_message).to_contain_text("limit is 10 MB, but big.csv is 11.0 MB")
    tab.wait_for_frame()
    assert (tab.step, tab.metrics) == expected_state

    checkpoint_index = tab["#timeline"].input_value()
    tab.set_field("optimizer.lr", "1000")
    tab.click("#play")
    expect(alert_message).to_contain_text("SGD diverged at step")
    tab.wait_for_frame()
    assert tab["#play"].inner_text() == "Play"
    tab.set_slider("#timeline", checkpoint_index)
    assert (tab.step, tab.metrics) == expected_state


def test_page_escapes_names_of_command_line_table(open_tab, tmp_path):
    table_path = tmp_path / "<i>.csv"
    make_injection_table().to_csv(table_path, index=False)
    with run_server(table_path, "--target", INJECTION_STRINGS[-1], "--no-browser", "--port", 0) as table_server:
        tab = open_tab(url=table_server.url)
        assert tab["[name=target] option"].all_inner_texts() == INJECTION_STRINGS
        assert set(tab[".confusion tbody th"].all_inner_texts()) == {"<b>auk</b>", "</script>", "gull"}
        assert (tab["#table-name"].inner_text(), tab["#link"].input_value()) == ("<i>.csv", "")
        tab.set_field("target", INJECTION_STRINGS[0])
        assert INJECTION_STRINGS[0] in tab["#question"].inner_text()
        assert tab["body :is(img, script, bdi *, th *, option *)"].count() == 0
        tab.page.close()


@pytest.mark.parametrize("width", [1280, 390])
def test_page_fits_viewport_and_is_keyboard_accessible(open_tab, width):
    tab = open_tab("data=digits&rival=SGD&layers=8,8,8,8,8,8")
    tab.page.set_viewport_size({"width": width, "height": 800})
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Enter")
    tab.wait_for_frame()
    assert tab.step == 1
    for selector, key in {"#timeline": "Home", "#layer-menu": "End", "#input-menu": "End", "#unit-menu": "End"}.items():
        tab[selector].press(key)
        tab.wait_for_frame()
    assert tab["#weight-title"].inner_text() == "12.bias[9] in the next step, number 1"
    assert tab.page.evaluate(AUDIT_LAYOUT_JS) == {"overflowingElements": [], "minFontSize": 12, "unlabeledControls": []}
