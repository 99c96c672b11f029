"""The JSON views of a model's internals: its weights, gradients and activations, and one weight's next update."""

from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import explain
from minigrad.arrays import Array
from minigrad.display.formatting import format_number
from minigrad.play.datasets import Dataset
from minigrad.play.trainer import Trainer, TrainerState
from minigrad.play.views import View, build_input_grid, encode_int8, get_plot_type

MAX_VISIBLE_UNITS = 16  # per layer; the visible block is the one that contains the selected weight
_HEATMAP_GRID_SIZE = 20
_MAX_HEATMAP_ROWS = 400
_TARGET_BIN_COUNT = 5


class WeightSelection(NamedTuple):
    """The indices of one weight. An `input_index` equal to the layer's input size selects the unit's bias."""

    layer_index: int
    unit_index: int
    input_index: int

    def clamp_indices(self, layer_sizes: list[int]) -> WeightSelection:
        """Return the nearest selection that is valid for a model with `layer_sizes`."""
        layer_index = _clamp_index(self.layer_index, len(layer_sizes) - 2)
        unit_index = _clamp_index(self.unit_index, layer_sizes[layer_index + 1] - 1)
        input_index = _clamp_index(self.input_index, layer_sizes[layer_index])
        return WeightSelection(layer_index, unit_index, input_index)

    def locate_element(self, layer_sizes: list[int]) -> tuple[str, tuple[int, ...]]:
        """Return the name of the parameter that contains this weight, and the weight's index in it."""
        if self.input_index == layer_sizes[self.layer_index]:
            return f"{2 * self.layer_index}.bias", (self.unit_index,)
        return f"{2 * self.layer_index}.weight", (self.unit_index, self.input_index)

    def build_view(self) -> View:
        """Return the indices under the keys that the page uses."""
        return {"layerIndex": self.layer_index, "unitIndex": self.unit_index, "inputIndex": self.input_index}


class _HeatmapSpec(NamedTuple):
    """How to compute a unit's heatmap from its activations on `inputs`."""

    inputs: Array
    projection: Array | None  # shape (cells, rows): maps activations to cells. If None, each row is one cell
    width: int
    description: str


def select_default_weight(trainer: Trainer) -> WeightSelection:
    """Select the first-layer weight with the largest gradient, since some, like a corner pixel's, never change."""
    magnitudes = np.abs(_compute_gradients(trainer)[0])
    unit_index, input_index = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
    return WeightSelection(0, int(unit_index), int(input_index))


def build_network_view(
    trainer: Trainer, layer_sizes: list[int], selection: WeightSelection, shows_gradients: bool
) -> View:
    """Return each layer's matrix of weights or gradients, with the bias as its last column, and the unit heatmaps."""
    if shows_gradients:
        arrays = _compute_gradients(trainer)
    else:
        arrays = [parameter.data for parameter in trainer.model.parameters()]
    matrices = [np.column_stack([weight, bias]) for weight, bias in zip(arrays[::2], arrays[1::2], strict=True)]
    max_magnitudes = [float(np.abs(matrix).max()) for matrix in matrices]
    # The square root compresses the range, so that one large value does not make all the others invisible.
    scale = max(max_magnitudes) or 1
    normalized_matrices = [np.sign(matrix) * np.sqrt(np.abs(matrix) / scale) for matrix in matrices]

    selected_units = [0] * len(layer_sizes)
    selected_units[selection.layer_index] = selection.input_index % layer_sizes[selection.layer_index]
    selected_units[selection.layer_index + 1] = selection.unit_index
    unit_offsets = [unit_index // MAX_VISIBLE_UNITS * MAX_VISIBLE_UNITS for unit_index in selected_units]
    return {
        "layerSizes": layer_sizes,
        "unitOffsets": unit_offsets,
        "matrices": list(map(encode_int8, normalized_matrices)),
        "maxMagnitudes": [format_number(magnitude, 2) for magnitude in max_magnitudes],
        **_build_heatmaps_view(trainer, unit_offsets),
    }


def build_weight_view(
    trainer: Trainer, layer_sizes: list[int], selection: WeightSelection, states: list[TrainerState]
) -> View:
    """Return the selected weight's value in each of `states`, and a dry run of its update on the next batch."""
    parameter_name, index = selection.locate_element(layer_sizes)
    weight_name = f"{parameter_name}{list(index)}"
    view: View = {
        "name": weight_name,
        "step": trainer.step + 1,
        "history": [(state.step, float(state.weights[parameter_name][index])) for state in states],
    }
    try:
        trace = explain.trace_step(
            trainer.model, *trainer.peek_next_batch(), loss=trainer.dataset.loss_function, optimizer=trainer.optimizer
        )
    except Exception as error:  # a user-defined optimizer may raise any exception
        error_section = {"title": "This step fails", "note": str(error), "header": [], "rows": []}
        return view | {"values": [], "sections": [error_section]}
    update = trace.update(weight_name)
    parameter = trace.parameters[parameter_name]
    slot_values = {name: value for name, value in update.after.items() if name != "w"}
    values = {
        "weight": parameter.w[index],
        "gradient": parameter.g[index],
        **slot_values,
        "step": parameter.step[index],
        "weight − step": parameter.w_next[index],
    }
    view["values"] = [(name, format_number(value, 4)) for name, value in values.items()]
    view["sections"] = [
        {"title": section.title, "note": section.note, "header": section.header, "rows": section.rows}
        for section in update.build_sections()
    ]
    return view


def _compute_gradients(trainer: Trainer) -> list[Any]:
    """Return the gradient of each parameter on the next batch."""
    X, y = trainer.peek_next_batch()
    trainer.model.zero_grad()
    trainer.dataset.loss_function(trainer.model(X), y).backward()
    return [parameter.grad for parameter in trainer.model.parameters()]


def _build_heatmaps_view(trainer: Trainer, unit_offsets: list[int]) -> View:
    """Return a heatmap of each visible unit's activations, and whether they are all 0."""
    spec = _build_heatmap_spec(trainer.dataset)
    with mg.no_grad():
        layer_outputs = [mg.tensor(spec.inputs)]
        for module_index in range(0, len(trainer.model), 2):
            layer_outputs.append(trainer.model[module_index : module_index + 2](layer_outputs[-1]))
    encoded_heatmaps = []
    inactive_flags = []
    for offset, layer_output in zip(unit_offsets, layer_outputs, strict=True):
        activations = layer_output.data[:, offset : offset + MAX_VISIBLE_UNITS]
        heatmaps = (activations if spec.projection is None else spec.projection @ activations).T
        encoded_heatmaps.append(encode_int8(heatmaps / np.abs(heatmaps).max(axis=1, keepdims=True).clip(1e-30)))
        inactive_flags.append((~activations.any(axis=0)).tolist())
    cell_count = len(spec.inputs if spec.projection is None else spec.projection)
    return {
        "heatmaps": encoded_heatmaps,
        "inactiveFlags": inactive_flags,
        "heatmapShape": (spec.width, cell_count // spec.width),
        "heatmapDescription": spec.description,
    }


def _build_heatmap_spec(dataset: Dataset) -> _HeatmapSpec:
    if get_plot_type(dataset) in ("boundary", "curve"):
        grid = build_input_grid(dataset, _HEATMAP_GRID_SIZE)
        return _HeatmapSpec(grid, None, _HEATMAP_GRID_SIZE, "its output for every input")
    X = dataset.X[:_MAX_HEATMAP_ROWS]
    y = dataset.y[:_MAX_HEATMAP_ROWS]
    if dataset.image_size:
        centered_pixels = (X - X.mean(axis=0)).T
        return _HeatmapSpec(X, centered_pixels, dataset.image_size, "the covariance of its output with each pixel")
    if dataset.classes:
        bin_count = len(dataset.classes)
        bin_indices = y
        description = "its mean output for each class"
    else:
        bin_count = _TARGET_BIN_COUNT
        bin_indices = np.argsort(np.argsort(y)) * bin_count // len(y)
        description = "its mean output for each target quintile, from low to high"
    bin_masks = bin_indices == np.arange(bin_count)[:, None]
    return _HeatmapSpec(X, bin_masks / bin_masks.sum(axis=1, keepdims=True).clip(1), bin_count, description)


def _clamp_index(index: int, max_index: int) -> int:
    return max(0, min(index, max_index))
