"""The ONNX graph of a table model, from features to predictions."""

import functools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.tabular.ensemble import MAX_LOG_OUTPUT, Ensemble, Member
from minigrad.tabular.export.builder import GraphBuilder, Value
from minigrad.tabular.export.inputs import build_day_of_year, build_features
from minigrad.tabular.predictor import Predictor, TargetModel
from minigrad.tabular.preprocessing.columns import Column
from minigrad.tabular.preprocessing.encoder import MAX_Z_SCORE, SOFT_CLIP_LIMIT, Encoder
from minigrad.tabular.preprocessing.ranges import DAYS_PER_YEAR, FeatureRanges

_ACTIVATION_BUILDERS: dict[type[nn.Module], Callable[[Value], Value]] = {
    nn.ReLU: lambda x: x.apply_op("Relu"),
    nn.LeakyReLU: lambda x: x.apply_op("LeakyRelu", alpha=nn.LeakyReLU().negative_slope),
    nn.GELU: lambda x: x.apply_op("Gelu"),
    nn.SiLU: lambda x: x * x.apply_op("Sigmoid"),
    nn.Tanh: lambda x: x.apply_op("Tanh"),
    nn.Sigmoid: lambda x: x.apply_op("Sigmoid"),
}


def export_onnx(
    target_models: Sequence[TargetModel], columns: Sequence[Column], missing_markers: Sequence[str]
) -> bytes:
    """Return the serialized ONNX model. `TableModel.export` documents its inputs and outputs."""
    graph = GraphBuilder(reserved_names=[column.name for column in columns])
    numeric, one_hot = build_features(graph, columns, missing_markers)
    outputs = [_build_predictor(target_model.predictor, numeric, one_hot) for target_model in target_models]
    metadata = {"targets": json.dumps([target_model.target.name for target_model in target_models])}

    classes = target_models[0].target.classes
    if classes is not None:
        probabilities = outputs[0]
        class_weights = target_models[0].predictor.class_weights
        class_scores = probabilities if class_weights is None else probabilities * class_weights
        class_indices = class_scores.apply_op("ArgMax", axis=1, keepdims=0)
        labels = _make_label_array(classes)
        graph.add_output("prediction", graph.add_node("Gather", labels, class_indices), labels.dtype)
        graph.add_output("probabilities", probabilities, np.float64, len(classes))
        metadata["classes"] = json.dumps(classes)
    elif len(outputs) == 1:
        graph.add_output("prediction", outputs[0].gather_columns(0), np.float64)
    else:
        graph.add_output("prediction", graph.concatenate_columns(outputs), np.float64, len(outputs))
    return graph.to_bytes(metadata)


def _make_label_array(classes: list[Any]) -> Array:
    """Return the labels as booleans, integers or floats if all have that type, and otherwise as strings."""
    if len(set(map(type, classes))) == 1:
        labels = np.array(classes)
        if labels.dtype.kind in "bif":
            return labels
    return np.array(list(map(str, classes)), object)


def _build_predictor(predictor: Predictor, numeric: Value | None, one_hot: Value | None) -> Value:
    """Mirror `Predictor.compute_outputs`. A regression output has shape (rows, 1)."""
    ensemble = predictor.ensemble
    ranges = predictor.ranges
    if numeric is None or ranges is None:
        return _build_ensemble(ensemble, numeric, one_hot)
    is_missing = numeric.apply_op("IsNaN") | (numeric < ranges.outlier_bounds[0]) | (numeric > ranges.outlier_bounds[1])
    clipped_values = _build_clipping(ranges, numeric)
    outputs = _build_ensemble(ensemble, is_missing.apply_op("Where", math.nan, clipped_values), one_hot)
    if not ranges.slopes.any():
        return outputs
    excess = (numeric - clipped_values).clip(-ranges.extrapolation_limits, ranges.extrapolation_limits)
    outputs += is_missing.apply_op("Where", 0.0, excess * ranges.slopes).apply_op("ReduceSum", [1])
    return outputs if ensemble.min_prediction is None else outputs.apply_op("Max", ensemble.min_prediction)


def _build_clipping(ranges: FeatureRanges, numeric: Value) -> Value:
    """Mirror `FeatureRanges._clip_to_bounds`."""
    clipped_values = numeric.clip(*ranges.clip_bounds)
    feature_indices = np.arange(len(ranges.slopes))
    for i in ranges.get_linear_date_indices():
        input_date = numeric.gather_columns([i])
        date = clipped_values.gather_columns([i])
        if ranges.has_full_year(i):
            year_count = ((input_date - date).apply_op("Abs") / DAYS_PER_YEAR).apply_op("Ceil")
            date = input_date - (input_date - date).apply_op("Sign") * (year_count * DAYS_PER_YEAR).apply_op("Ceil")
        date = input_date.apply_op("IsNaN").apply_op("Where", math.nan, date)
        for index, value in ((i, date), (i + 1, build_day_of_year(date))):
            clipped_values = numeric.graph.add_node("Where", feature_indices == index, value, clipped_values)
    return clipped_values


def _build_ensemble(ensemble: Ensemble, numeric: Value | None, one_hot: Value | None) -> Value:
    """Mirror `Ensemble.__call__`."""
    inputs = {id(encoder): _build_encoder(encoder, numeric, one_hot) for encoder in ensemble.encoders}
    member_outputs = [_build_member(member, inputs[id(member.encoder)]) for member in ensemble.members]
    if ensemble.is_classifier and ensemble.logit_offsets is None:
        member_outputs = [logits.apply_op("Softmax") for logits in member_outputs]
    terms = (
        outputs * float(member.blend_weight) for outputs, member in zip(member_outputs, ensemble.members, strict=True)
    )
    weighted_sum = functools.reduce(operator.add, terms)
    if ensemble.is_classifier:
        if ensemble.logit_offsets is None:
            return weighted_sum
        return (weighted_sum + ensemble.logit_offsets).apply_op("Softmax")
    predictions = weighted_sum * ensemble.target_scale + ensemble.target_center
    return predictions if ensemble.min_prediction is None else predictions.apply_op("Max", ensemble.min_prediction)


def _build_encoder(encoder: Encoder, numeric: Value | None, one_hot: Value | None) -> Value:
    """Mirror `Encoder.__call__`."""
    blocks = []
    if numeric is not None:
        is_missing = numeric.apply_op("IsNaN")
        imputed_values = is_missing.apply_op("Where", encoder.medians, numeric)
        z = ((imputed_values - encoder.centers) / encoder.scales).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        if encoder.is_robust:
            blocks.append(z.astype(np.float32).apply_op("Asinh"))
        else:
            blocks.append((z / (z * z / SOFT_CLIP_LIMIT**2 + 1.0).apply_op("Sqrt")).astype(np.float32))
        if encoder.bin_features.size:
            bin_widths = encoder.bin_upper_edges - encoder.bin_lower_edges
            fractions = (imputed_values.gather_columns(encoder.bin_features) - encoder.bin_lower_edges) / bin_widths
            blocks.append(((fractions.clip(0.0, 1.0) - encoder.bin_means) * encoder.bin_scales).astype(np.float32))
        if encoder.missing_indicator_features.size:
            blocks.append(is_missing.gather_columns(encoder.missing_indicator_features).astype(np.float32))
    if one_hot is not None:
        blocks.append(one_hot)
    return blocks[0].graph.concatenate_columns(blocks)


def _build_member(member: Member, x: Value) -> Value:
    """Mirror `Member.__call__`."""
    for layer in member.network:
        if isinstance(layer, nn.Linear):
            x = x.apply_op("Gemm", *(parameter.data for parameter in layer.parameters()), transB=1)
        else:
            x = _ACTIVATION_BUILDERS[type(layer)](x)
    x = x.astype(np.float64)
    return x.apply_op("Min", MAX_LOG_OUTPUT).apply_op("Exp") if member.has_log_link else x
