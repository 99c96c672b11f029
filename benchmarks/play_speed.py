"""Measure the playground's startup time, frame rate, control latency and memory use, in Chromium.

    python benchmarks/play_speed.py [MINUTES]    # duration of the memory benchmark: 10 by default

Requires the `dev` extra, and Chromium on PATH. Times are measured in the page, up to the frame that shows the result.
The baseline for the frame rate is the browser's `requestAnimationFrame` rate over the same interval.
"""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from playwright.sync_api import Browser, Page, sync_playwright
from timing import format_number, print_table

CONFIGURATIONS = {
    "spiral, 2-16-16-2": {},
    "two optimizers": {"rival": "Momentum"},
    "digits, 64-64-64-10": {"data": "digits", "layers": "64, 64"},
    "91,000 weights": {"layers": "256, 256, 96"},
}
# Each value is (CSS selector, two values to alternate between). None means a click.
CONTROLS = {
    "pause or play": ("#play", [None, None]),
    "learning rate": ("[name='optimizer.lr']", ["0.008", "0.01"]),
    "select a weight": ("#unit-menu", ["unit 1", "unit 2"]),
    "gradients": ("#gradients, #weights", [None, None]),
    "optimizer": ("[name=optimizer]", ["RMSprop", "Adam"]),
    "seed, which restarts training": ("[name=seed]", ["1", "0"]),
    "rewind": ("#timeline", ["0", "1"]),
    "one step": ("#step", [None, None]),
}

OPERATE_CONTROL_JS = """async ([selector, value, iteration]) => {
    const elements = document.querySelectorAll(selector);
    const control = elements[(iteration + 1) % elements.length];
    const startTime = performance.now();
    if (value === null) control.click();
    else {
        control.value = value;
        for (const name of ["input", "change"]) control.dispatchEvent(new Event(name, {bubbles: true}));
    }
    while (document.body.dataset.state === "waiting") await new Promise(requestAnimationFrame);
    return performance.now() - startTime;
}"""
TIME_TO_ACCURACY_JS = """async () => {
    const getAccuracy = () => parseFloat([...document.querySelectorAll(".metrics b")].at(-1).textContent);
    const startTime = performance.now();
    document.getElementById("play").click();
    while (getAccuracy() < 98) await new Promise(requestAnimationFrame);
    return (performance.now() - startTime) / 1000;
}"""
COUNT_FRAMES_JS = """async seconds => {
    const stepLabel = document.getElementById("current-step");
    const steps = [];
    const startTime = performance.now();
    while (performance.now() - startTime < 1000 * seconds) {
        await new Promise(requestAnimationFrame);
        steps.push(Number(stepLabel.textContent.replaceAll(",", "")));
    }
    return [new Set(steps).size, steps.length, steps.at(-1) - steps[0]].map(count => count / seconds);
}"""


@contextmanager
def open_playground(browser: Browser) -> Iterator[tuple[Page, psutil.Process, float]]:
    """Start a playground, and yield its page, its server process, and the seconds until the first frame."""
    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "minigrad", "play", "--no-browser", "--port", "0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            page.goto(server.stdout.readline())
            page.wait_for_selector("body[data-state=paused]", timeout=120_000)
            yield page, server, time.perf_counter() - start_time
        finally:
            page.close()
            server.terminate()


def start_training(page: Page, fields: dict[str, str], is_unthrottled: bool) -> None:
    """Set the form `fields`, optionally select the maximum speed, and click Play."""
    for name, value in fields.items():
        page.evaluate(OPERATE_CONTROL_JS, [f"[name={name}]", value, 0])
    if is_unthrottled:
        page.evaluate(OPERATE_CONTROL_JS, ["#speed", page.get_attribute("#speed", "max"), 0])
    page.evaluate(OPERATE_CONTROL_JS, ["#play", None, 0])


def benchmark_startup(browser: Browser) -> None:
    """Print the time to the first frame, and the time to reach 98% test accuracy."""
    startup_times = []
    training_times = []
    # The first run is discarded. It fills numba's cache, also for RMSprop, which `CONTROLS` selects.
    for _ in range(6):
        with open_playground(browser) as (page, _, startup_seconds):
            startup_times.append(startup_seconds)
            training_times.append(page.evaluate(TIME_TO_ACCURACY_JS))
            page.evaluate(OPERATE_CONTROL_JS, ["[name=optimizer]", "RMSprop", 0])
    samples = {
        "From the command to the page": startup_times[1:],
        "From Play to 98% test accuracy on the spiral": training_times[1:],
    }
    rows = [
        (name, format_number(statistics.median(times)), format_number(max(times))) for name, times in samples.items()
    ]
    print_table("Seconds, in five runs", ("", "Median", "Maximum"), rows)


def measure_control_latencies(page: Page) -> list[float]:
    """Operate each control ten times, and return the sorted latencies in milliseconds."""
    latencies = []
    for selector, values in CONTROLS.values():
        for iteration in range(10):
            page.wait_for_timeout(90)
            latencies.append(page.evaluate(OPERATE_CONTROL_JS, [selector, values[iteration % 2], iteration]))
    return sorted(latencies)


def benchmark_rendering(browser: Browser) -> None:
    """Print the step rate, the frame rate and the control latencies of each configuration."""
    rows = []
    for name, fields in CONFIGURATIONS.items():
        for is_unthrottled in (False, True):
            with open_playground(browser) as (page, _, _):
                start_training(page, fields, is_unthrottled)
                page.wait_for_function("() => document.getElementById('current-step').textContent.length > 2")
                frame_rate, browser_frame_rate, step_rate = page.evaluate(COUNT_FRAMES_JS, 4)
                latencies = measure_control_latencies(page)
            p95_latency = latencies[-len(latencies) // 20]
            values = [step_rate, frame_rate, frame_rate / browser_frame_rate]
            values += [statistics.median(latencies), p95_latency, latencies[-1]]
            rows.append((name, "maximum" if is_unthrottled else "default", *map(format_number, values)))
    header = (
        "Configuration",
        "Speed",
        "Steps/s",
        "Frames/s",
        "Of browser frames",
        "Latency, median ms",
        "95%",
        "Maximum",
    )
    print_table("Frame rate and control latency", header, rows)


def benchmark_memory(browser: Browser, minutes: int) -> None:
    """Print the memory use of the server and of the page after each minute."""
    rows = []
    with open_playground(browser) as (page, server, _):
        start_training(page, {"rival": "Momentum"}, is_unthrottled=True)
        devtools = page.context.new_cdp_session(page)
        for minute in range(1, minutes + 1):
            page.wait_for_timeout(60_000)
            devtools.send("HeapProfiler.collectGarbage")
            server_megabytes = server.memory_info().rss / 1e6
            heap_megabytes = devtools.send("Runtime.getHeapUsage")["usedSize"] / 1e6
            node_count = devtools.send("Memory.getDOMCounters")["nodes"]
            step = page.inner_text("#current-step")
            rows.append(
                (str(minute), step, format_number(server_megabytes), format_number(heap_megabytes), str(node_count))
            )
    print_table("Two optimizers at maximum speed", ("Minute", "Step", "Server, MB", "Page heap, MB", "DOM nodes"), rows)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        benchmark_startup(chromium)
        benchmark_rendering(chromium)
        benchmark_memory(chromium, int(sys.argv[1]) if len(sys.argv) > 1 else 10)
