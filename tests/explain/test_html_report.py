"""`explain.report` and the formatting of its content."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import explain, nn, optim, tabular
from minigrad.display.curves import plot_history
from minigrad.display.formatting import escape_unprintable, format_quantity, truncate_names
from minigrad.display.html import HtmlPage
from minigrad.explain.html_report import Report
from tests.helpers import fit_model, make_bird_table, make_blobs, make_small_mlp


@pytest.fixture
def write_report(tmp_path):
    """A function that trains a model and returns the HTML of its report."""

    def train_and_report(model, X, y, loss=nn.cross_entropy, optimizer=None, monitor=True, **options):
        fit_options = {"loss": loss, "optimizer": optimizer or optim.Adam(model.parameters(), lr=0.01)}
        try:
            history = fit_model(model, (X, y), monitor=monitor, validation=options.get("validation"), **fit_options)
        except mg.DivergenceError as error:
            history = error.history
        explain.report(tmp_path / "report.html", model, X, y, history=history, **fit_options, **options)
        return (tmp_path / "report.html").read_text("utf-8")

    return train_and_report


def extract_headings(html):
    return re.findall(r"<h2>(.*)</h2>", html)


def extract_plot_texts(html):
    plots = (ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r"xml;base64,([^\"]*)", html))
    return [element.text for plot in plots for element in plot.findall(".//{*}text")]


def extract_confusion_matrix(html):
    rows = re.findall(r'<th scope="row">.*?</tr>', html, re.DOTALL)
    return [[int(count or 0) for count in re.findall(r">(\d*)</td>", row)] for row in rows]


@pytest.mark.slow
def test_report_evaluates_classifier_on_validation_data(write_report):
    model = make_small_mlp()
    X, y = make_blobs(80, seed=1)
    html = write_report(model, *make_blobs(), validation=(X, y))
    y_pred = model.predict(X).argmax(axis=1)
    assert extract_confusion_matrix(html) == [[((y == i) & (y_pred == j)).sum() for j in range(3)] for i in range(3)]
    assert f"<b>{(y == y_pred).mean():.1%}</b>on 80 held-out rows" in html
    assert extract_headings(html) == [
        *("Diagnosis", "Learning curves", "Confusion matrix", "Prediction errors", "Each layer over time"),
        *("The loss along a step", "Curvature and the stability limit", "One step, explained", "The graph"),
    ]
    assert {"validation", "Gradient norm", "Update size", "Accuracy", "output layer"} <= set(extract_plot_texts(html))
    probabilities = np.exp(model.predict(X)) / np.exp(model.predict(X)).sum(axis=1, keepdims=True)
    most_confident_errors = sorted(np.flatnonzero(y_pred != y), key=lambda row: -probabilities[row].max())[:12]
    assert re.findall(r'"Row"[^>]*>(\d+)<', html) == list(map(str, most_confident_errors)) != []
    assert f"the baseline is {np.bincount(y).max() / 80:.1%}" in html


@pytest.mark.slow
def test_report_plots_decision_boundary_with_escaped_names(write_report):
    X, y = make_blobs()
    class_names = ["_<script>", r"$\nothing$ 猫"]
    feature_names = ["a & b\x00", "$x$"]
    loss = nn.binary_cross_entropy_with_logits
    html = write_report(nn.MLP([2, 8, 1]), X[:, :2], y == 0, loss, class_names=class_names, feature_names=feature_names)
    assert "Decision boundary" in extract_headings(html)
    assert np.sum(extract_confusion_matrix(html), axis=1).tolist() == [(y != 0).sum(), (y == 0).sum()]
    assert {*class_names, r"a & b\x00", "$x$"} <= set(extract_plot_texts(html))


@pytest.mark.slow
@pytest.mark.parametrize("output_count", [1, 2])
def test_report_plots_residuals_for_regression(write_report, output_count):
    model = nn.MLP([2, 8, output_count])
    X, _ = make_blobs()
    y = X[:, 2] if output_count == 1 else X[:, 2:]
    html = write_report(model, X[:, :2], y, nn.mse_loss, monitor=False)
    assert f"<b>{np.sqrt(np.mean((model.predict(X[:, :2]).squeeze() - y) ** 2)):.3g}</b>" in html
    assert "Residuals" in extract_headings(html)
    assert ("Prediction over the two inputs" in extract_headings(html)) == (output_count == 1)
    assert "monitor=True" in html


@pytest.mark.slow
def test_loss_profile_and_curvature_match_closed_form(tmp_path):
    model = nn.Linear(4, 1, seed=0, dtype=np.float64)
    X, y = make_blobs(200)
    design_matrix = np.column_stack([X, np.ones(200)])
    hessian = 2 * design_matrix.T @ design_matrix / 200
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with explain.watch(model, optimizer) as watch:
        old_loss = ((model(X)[:, 0] - y) ** 2).mean()
        old_loss.backward()
        optimizer.step()
    g = np.append(model.weight.grad, model.bias.grad)
    new_loss = np.mean((model.predict(X)[:, 0] - y) ** 2)
    html = watch.report(tmp_path / "report.html").html
    assert f"Step 1, the last one, changes the loss of its own batch from {old_loss:.3g} to {new_loss:.3g}." in html
    assert f"minimum along this line is at {g @ g / (g @ hessian @ g) / 0.1:.1f} times" in html
    assert f"Largest curvature<b>{np.linalg.eigvalsh(hessian)[-1]:.3g}</b>" in html
    assert "Stability limit<b>20</b>" in html


def test_headline_uses_weights_restored_by_early_stopping(tmp_path):
    model = make_small_mlp()
    X, y = make_blobs(12)
    fit_options = {
        "loss": nn.cross_entropy,
        "optimizer": optim.Adam(model.parameters(), lr=0.1),
        "validation": make_blobs(seed=1),
    }
    history = fit_model(model, (X, y), epochs=40, patience=40, **fit_options)
    html = explain.report(tmp_path / "report.html", model, X, y, history=history, **fit_options).html
    assert history.best_epoch < 20
    assert f"Training loss<b>{nn.cross_entropy(model(X), y):.3g}</b>" in html


@pytest.mark.slow
def test_tabular_report_describes_saved_ensemble_member(monkeypatch, tmp_path):
    calls = []

    def record_call(report, title, headline):
        calls.append((report, headline))
        return HtmlPage("")

    monkeypatch.setattr(Report, "render_page", record_call)
    model = tabular.train(make_bird_table(), "mass", report=tmp_path / "report.html", folds=2)
    ((report, headline),) = calls
    output_weight = report.context.model.parameters()[-2].data
    saved_weights = [
        member.network.parameters()[-2].data for member in model.target_models[0].predictor.ensemble.members
    ]
    assert any(np.array_equal(output_weight, weight) for weight in saved_weights)
    assert report.context.optimizer.steps == report.context.history.steps < report.full_history.steps
    assert headline[0].value == f"{model.validation_score:.3g}"
    assert report.diagnosis == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"optimizer": "sgd"}, ["no sign that the learning rate of up to 0.4 is"]),
        ({"lr": 1e-7}, ["<h3>Learning rate too low", "<h3>No better than baseline", "the baseline is"]),
    ],
)
def test_tabular_report_checks_actual_learning_rate(options, phrases, tmp_path):
    tabular.train(make_bird_table(), "mass", report=tmp_path / "report.html", folds=2, layers=[8], **options)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert [phrase for phrase in phrases if phrase not in html] == []


def test_tabular_summary_distinguishes_long_labels_and_normalizes_spaces():
    labels = {name: f"no\xa0break\u3000{'x' * 60}\\xa0 {name}" for name in ("auk", "tern", "gull")}
    text = str(tabular.train(make_bird_table().replace(labels), "kind", folds=2, epochs=1, layers=[], optimizer="adam"))
    text = " ".join(text.split())
    assert [text.count(f"xa0 {name}") for name in labels] == [2, 2, 2]
    assert text.count("no break x") == 6


def test_trace_of_late_step_shows_bias_correction_and_data_names():
    model = nn.MLP([4, 8, 3], dropout=0.2)
    optimizer = optim.Adam(model.parameters())
    fit_model(model, optimizer=optimizer, epochs=150)
    text = str(explain.trace_step(model.train(), *make_blobs(), loss=nn.cross_entropy, optimizer=optimizer))
    assert re.search(r"c1 += 1 - beta1 \*\* t", text)
    assert re.search(r"3 +Linear\(8, 3\) +output layer +3.weight", text)
    assert "DropoutMask(z2, mask)" in text
    assert "const" not in text


@given(st.lists(st.text("ab", min_size=1, max_size=30), unique=True), st.integers(4, 20))
def test_shortened_names_are_unique_and_within_width(names, width):
    short_names = truncate_names(names, width)
    assert len(set(short_names)) == len(names)
    assert all(len(name) <= width + 5 for name in short_names)
    assert all(short_name == name for short_name, name in zip(short_names, names, strict=True) if len(name) <= width)


def test_names_and_numbers_are_formatted_readably():
    assert truncate_names(["x" * 50 + " north", "x" * 50 + " south"], 20) == [
        "x" * 10 + "…xxx north",
        "x" * 10 + "…xxx south",
    ]
    assert escape_unprintable("a\xa0b\u3000c\u202fd\x1b\u202e") == r"a b c d\x1b\u202e"
    assert list(map(format_quantity, [23840.2, 999.7, -1234.5e3, 0.012345, 2e12])) == [
        "23,840",
        "1,000",
        "-1,234,500",
        "0.0123",
        "2e+12",
    ]


def test_report_omits_decision_boundary_for_embedding_indices(write_report, rng):
    X = rng.integers(20, size=(50, 2))
    html = write_report(
        nn.Sequential(nn.Embedding(20, 2), nn.Flatten(), nn.Linear(4, 3)), X, X[:, 0] % 3, monitor=False
    )
    assert "Confusion matrix" in extract_headings(html)
    assert "Decision boundary" not in extract_headings(html)


@pytest.mark.slow
def test_confusion_matrix_pools_rare_classes(write_report, rng):
    counts = extract_confusion_matrix(
        write_report(nn.MLP([4, 8, 500]), make_blobs(600)[0], rng.integers(500, size=600))
    )
    assert (np.shape(counts), np.sum(counts)) == ((31, 31), 600)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lr", "monitor", "cause"),
    [(0.7, False, "Learning rate too high"), (1e4, False, "Not finite"), (1e4, True, "Learning rate too high")],
)
def test_report_gives_cause_of_divergence(write_report, lr, monitor, cause):
    model = make_small_mlp()
    X, _ = make_blobs()
    html = write_report(model, X, X[:, :3], nn.mse_loss, optim.SGD(model.parameters(), lr=lr), monitor)
    assert re.search("<h3>(.*)</h3>", html)[1] == cause
    assert ("The weights have diverged" in html) == (cause == "Not finite")


@pytest.mark.slow
def test_report_traces_step_after_schedule_has_finished(write_report):
    model = make_small_mlp()
    optimizer = optim.SGD(model.parameters(), lr=optim.schedules.cosine(0.1, total_steps=12))
    html = write_report(model, *make_blobs(), optimizer=optimizer)
    assert "Learning rate" in extract_plot_texts(html)
    assert float(re.search(r"= lr = ([\d.]+)", html)[1]) > 0.05


def test_invalid_arguments_do_not_overwrite_existing_report(write_report, tmp_path):
    html = write_report(make_small_mlp(), *make_blobs())
    with pytest.raises(ValueError, match="class_names must contain 3 names, got 2"):
        write_report(make_small_mlp(), *make_blobs(), class_names=["a", "b"])
    assert (tmp_path / "report.html").read_text("utf-8") == html


@pytest.mark.parametrize(("losses", "scale"), [([10, 0.1, 0.001], "log"), ([1, 0, -1], "linear")])
def test_loss_curve_uses_log_scale_only_for_positive_losses(losses, scale):
    assert plot_history(mg.History(loss=losses, lr=[0.1] * 3))[0].axes[0].get_yscale() == scale
