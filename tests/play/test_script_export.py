"""Exported scripts reproduce the run bit for bit."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minigrad.cli.user_modules import load_optimizer_classes
from minigrad.play.optimizers import build_optimizer_specs
from tests.play.helpers import (
    BUILTIN_SPECS,
    CUSTOM_OPTIMIZERS_SOURCE,
    INJECTION_STRINGS,
    RecordingController,
    make_injection_table,
)

CONFIG_CHANGES = [
    {"optimizer": "Adam"},
    {"optimizer": "SGD"},
    {"optimizer": "Averaged(Adam)"},
    {"optimizer.lr": "0.03"},
    {"optimizer.weight_decay": "0.1"},
    {"batch_size": "5"},
    {"batch_size": "all"},
    {"rival": "Momentum"},
    {"start": "huge"},
    {"data": "curve"},
]
# A configuration change, the number of steps to train after it, and optionally a step to seek to.
OPERATIONS = st.tuples(st.sampled_from(CONFIG_CHANGES), st.integers(1, 20), st.none() | st.integers(0, 40))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_name", BUILTIN_SPECS)
def test_every_optimizer_supports_inspection_reconfiguration_and_export(optimizer_name):
    controller = RecordingController({"optimizer": optimizer_name, "layers": "4", "batch_size": "all"})
    controller.run_steps(3)
    fields = controller.run.config.to_fields()
    flag_changes = {name: "True" for name, text in fields.items() if text == "False" and "nesterov" not in name}
    value_changes = {name: "0.004" for name in fields if name.endswith((".lr", ".weight_decay", ".l2"))}
    controller.set_fields(flag_changes | value_changes)
    controller.send_command("selectWeight", layerIndex=1, unitIndex=1, inputIndex=2)
    expected_weight = float(dict(controller.build_frame()["weight"]["values"])["weight − step"])
    controller.send_command("step")
    assert controller.get_state().weights["2.weight"][1, 2] == pytest.approx(expected_weight, rel=6e-4)
    assert "\noptimizer.lr = 0.004\n" in controller.assert_script_reproduces_run()


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(OPERATIONS, max_size=5))
def test_script_reproduces_any_sequence_of_operations(operations):
    controller = RecordingController({"layers": "4"})
    for changes, step_count, seek_step in operations:
        controller.set_fields(changes)
        controller.run_steps(step_count)
        controller.build_frame()
        if seek_step is not None:
            controller.send_command("seek", step=seek_step)
    controller.send_command("setView", trainerIndex=len(operations) % 2, showsGradients=True)
    assert len(controller.assert_script_reproduces_run().splitlines()) < 60


def test_script_reproduces_custom_optimizer_also_after_exception(tmp_path):
    source_file = tmp_path / "custom.py"
    source_file.write_text(CUSTOM_OPTIMIZERS_SOURCE)
    specs = build_optimizer_specs({source_file: load_optimizer_classes(source_file)})
    controller = RecordingController({"optimizer": "DecayedSGD (custom.py)", "optimizer.decay": "0.99"}, specs)
    controller.run_steps(9)
    assert "decay=0.99" in controller.assert_script_reproduces_run()
    controller.set_fields({"optimizer": "FailingSGD (custom.py)"})
    controller.send_command("play")
    controller.run_steps(50)
    frame = controller.build_frame()
    assert (frame["step"], frame["isPlaying"]) == (15, False)
    assert frame["trainers"][0]["failure"] == "stopped at step 16 with RuntimeError: simulated failure"
    controller.assert_script_reproduces_run()


def test_script_escapes_file_and_column_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Windows allows neither a double quote nor a newline in a file name.
    file_name = "it's a {table}.csv" if sys.platform == "win32" else 'it\'s "a"\n{table}.csv'
    controller = RecordingController()
    make_injection_table().to_csv(file_name, index=False)
    controller.upload_table(f"../../{file_name}", make_injection_table())
    assert controller.messages["dataset"]["targetName"] == INJECTION_STRINGS[-1]
    for fields in [
        {"ignore": INJECTION_STRINGS[2]},
        {"target": INJECTION_STRINGS[2], "ignore": ""},
        {"target": INJECTION_STRINGS[1]},
    ]:
        controller.send_command("setTableOptions", fields=fields)
        controller.run_steps(5)
        controller.assert_script_reproduces_run()
    assert [path.name for path in tmp_path.iterdir()] == [file_name]
