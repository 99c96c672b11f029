"""The manual's examples run and print what their comments say, its links resolve, and its source guide is accurate."""

import ast
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pandas as pd
import pytest

import minigrad as mg
from tests.helpers import PROJECT_ROOT, import_onnxruntime, run_python

PACKAGE_DIRECTORY = Path(mg.__file__).parent
PAGES = {
    path.relative_to(PROJECT_ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*PROJECT_ROOT.glob("*.md"), *PROJECT_ROOT.glob("docs/**/*.md")])
}
GUIDE = "docs/tutorial/reading-the-source.md"


def find_code_blocks(page_name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page_name], re.DOTALL)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An otherwise empty current directory that has the example data at the same relative path as a clone."""
    shutil.copytree(PROJECT_ROOT / "docs" / "data", tmp_path / "docs" / "data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page_name", [page_name for page_name in PAGES if find_code_blocks(page_name)])
def test_python_blocks_print_their_comments(page_name, capsys):
    namespace = {"__name__": "__main__"}
    assert "print(" in "".join(find_code_blocks(page_name))
    # ONNX Runtime blocks run last, so that the others are checked where a missing build skips the test.
    for block in sorted(find_code_blocks(page_name), key=lambda block: "onnxruntime" in block):
        if "onnxruntime" in block:
            import_onnxruntime()
        exec(compile(block, page_name, "exec"), namespace)
        expected_lines = re.findall(r"(?m)^print\(.*\)  # (.*)$", block)
        assert capsys.readouterr().out.splitlines() == expected_lines


@pytest.mark.slow
def test_readme_table_commands_run(working_directory, run_cli):
    shell_text = "".join(find_code_blocks("README.md", "sh"))
    commands = re.findall(r"(?m)^minigrad ((?:train|predict|compare) [^>\n]*)(?:> (.*))?$", shell_text)
    assert len(commands) == 3
    for arguments, output_name in commands:
        run_cli(*shlex.split(arguments, comments=True))
        if output_name:
            (working_directory / output_name).write_text(run_cli.last_result.stdout, "utf-8")
    predictions = pd.read_csv(working_directory / "predictions.csv")
    assert predictions.prediction.corr(predictions.price) > 0.9
    assert (working_directory / "compare.png").exists()


def find_anchors(path):
    prose = re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)]


def find_links(page_name):
    """Return the resolved path and the anchor of each relative link on a page."""
    page_path = PROJECT_ROOT / page_name
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page_name])
    return [((page_path.parent / (target or page_path.name)).resolve(), anchor) for target, anchor in links]


@pytest.mark.parametrize("page_name", PAGES)
def test_links_and_paths_resolve(page_name):
    for path, anchor in find_links(page_name):
        assert path.exists()
        assert not anchor or anchor in find_anchors(path)
    for quoted_path in re.findall(r"\b(?:benchmarks|docs|examples|minigrad|tests)/[\w/]+\.\w+", PAGES[page_name]):
        assert (PROJECT_ROOT / quoted_path).exists()


def test_index_links_to_every_page():
    linked_paths = {path for path, _ in find_links("docs/README.md")}
    page_paths = {path.resolve() for path in PROJECT_ROOT.glob("docs/**/*.md") if path.name != "README.md"}
    assert page_paths <= linked_paths


@pytest.fixture(scope="module")
def entered_functions():
    """The (file, qualified name) of each minigrad function that the `with` block of the guide's example enters."""
    (source,) = find_code_blocks(GUIDE)
    setup, _, remainder = source.partition("with mg.reference_mode():")
    step_source = remainder.partition("\n\n")[0]
    namespace = {}
    exec(setup, namespace)
    code_objects = set()
    previous_trace = sys.gettrace()
    with mg.reference_mode():
        sys.settrace(lambda frame, event, argument: code_objects.add(frame.f_code))
        try:
            exec(textwrap.dedent(step_source), namespace)
        finally:
            sys.settrace(previous_trace)
    return {
        (Path(code.co_filename).relative_to(PACKAGE_DIRECTORY).as_posix(), code.co_qualname)
        for code in code_objects
        if Path(code.co_filename).is_relative_to(PACKAGE_DIRECTORY)
    }


def count_lines(path):
    """Return the number of lines in `path`, and the number that are not docstrings, comments or blank."""
    source = path.read_text("utf-8")
    lines = source.splitlines()
    code_line_numbers = {number for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            code_line_numbers -= set(range(node.lineno, node.end_lineno + 1))
    return len(lines), len(code_line_numbers)


def test_guide_lists_entered_files_with_line_counts(entered_functions):
    rows = re.findall(r"(?m)^\| \[(\S+)\].* \| (\d+) \| (\d+) \|$", PAGES[GUIDE])
    documented_counts = {filename: (int(total), int(code)) for filename, total, code in rows}
    actual_counts = {filename: count_lines(PACKAGE_DIRECTORY / filename) for filename, _ in entered_functions}
    assert documented_counts.keys() == actual_counts.keys()
    for filename, counts in actual_counts.items():
        assert documented_counts[filename] == pytest.approx(counts, rel=0.1), filename

    actual_totals = [sum(column) for column in zip(*actual_counts.values(), strict=True)]
    for page_name in (GUIDE, "README.md"):
        summary = re.search(r"(\d+) files of about ([\d,]+) lines, of which ([\d,]+) are code", PAGES[page_name])
        file_count, *totals = (int(number.replace(",", "")) for number in summary.groups())
        assert file_count == len(actual_counts)
        assert totals == pytest.approx(actual_totals, rel=0.1)


def test_guide_names_only_entered_methods(entered_functions):
    step_section = PAGES[GUIDE].partition("## The step")[2].partition("## The files")[0]
    documented_names = set(re.findall(r"`([A-Z]\w+\.\w+|backpropagate|cross_entropy)`", step_section))
    assert {"Affine.backward", "Optimizer.step", "Adam.update"} <= documented_names
    assert documented_names <= {name for _, name in entered_functions}


@pytest.mark.slow
def test_api_reference_builds(tmp_path):
    run_python(PROJECT_ROOT / "docs" / "build_api.py", tmp_path)
    expected_members = {
        "minigrad": "CompiledFunction.scan",
        "minigrad/datasets": "load_digits",
        "minigrad/estimators": "MLPRegressor.fit",
        "minigrad/explain": "watch",
        "minigrad/nn": "Linear.__init__",
        "minigrad/optim": "SyncReplicas",
        "minigrad/optim/line_search": "armijo",
        "minigrad/optim/schedules": "cosine",
        "minigrad/tabular": "train",
        "minigrad/testing": "check_kernel",
    }
    for page_name, member_name in expected_members.items():
        html = (tmp_path / f"{page_name}.html").read_text("utf-8")
        assert f'id="{member_name}"' in html
        assert "Arguments:</h6>" in html
        assert 'id="Tensor.unsqueeze"' not in html
        assert None.__doc__ not in html
