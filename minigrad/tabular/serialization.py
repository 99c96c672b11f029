"""The file format of a table model.

Every tensor key and metadata key is a literal in this module, so renaming a Python attribute does not change the
files. Keys that older format versions lack are read with a default. Loaded arrays are validated here, because the
kernels do not check shapes or indices.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.io.storage import FileContents, add_prefix
from minigrad.tabular.ensemble import Ensemble, Member, build_network
from minigrad.tabular.intervals import IntervalModel
from minigrad.tabular.io.options import ColumnFormat
from minigrad.tabular.metrics import Score
from minigrad.tabular.predictor import Predictor, TargetModel
from minigrad.tabular.preprocessing.columns import Column, get_category_counts, get_numeric_feature_names
from minigrad.tabular.preprocessing.encoder import Encoder
from minigrad.tabular.preprocessing.ranges import FeatureRanges
from minigrad.tabular.preprocessing.target import Target

type Metadata = dict[str, Any]

FILE_KIND = "table model"
# A key under "stricter" is one of these prefixes followed by the repr of a column name. The prefix is the file's only
# record of the kind of split.
TIME_SPLIT_KEY_PREFIX = "the latest rows by "
GROUP_SPLIT_KEY_PREFIX = "unseen groups of "


class ModelState(NamedTuple):
    """The attributes of a `TableModel` that are saved."""

    target_models: list[TargetModel]
    columns: list[Column]
    column_summaries: list[tuple[str, str]]
    notes: list[str]
    missing_markers: list[str]


def serialize_model(state: ModelState) -> FileContents:
    """Return the tensors and metadata of a table model file."""
    arrays: dict[str, Array] = {}
    target_entries = []
    for index, target_model in enumerate(state.target_models):
        target_arrays, target_metadata = _serialize_target_model(target_model)
        arrays |= add_prefix(_get_target_prefix(index), target_arrays)
        target_entries.append(target_metadata)
    metadata = {
        "kind": FILE_KIND,
        "goals": target_entries,
        "columns": [_serialize_column(column) for column in state.columns],
        "accounts": state.column_summaries,
        "notes": state.notes,
        "missing": state.missing_markers,
    }
    return FileContents(arrays, metadata)


def deserialize_model(contents: FileContents) -> ModelState:
    """Rebuild a table model from the contents of a file that is migrated to the current format version."""
    _, metadata = contents
    if metadata.get("kind") != FILE_KIND:
        raise ValueError(
            f"the file is not a table model: its kind is {metadata.get('kind')!r}, expected {FILE_KIND!r}. "
            "Use mg.load for a file of weights"
        )
    columns = [_deserialize_column(entry) for entry in metadata["columns"]]
    target_models = [
        _deserialize_target_model(FileContents(contents.select_arrays(_get_target_prefix(index)), entry), columns)
        for index, entry in enumerate(metadata["goals"])
    ]
    if not target_models:
        raise ValueError("the table model has no target")
    column_summaries = [(name, summary) for name, summary in metadata["accounts"]]
    return ModelState(target_models, columns, column_summaries, metadata["notes"], metadata["missing"])


def serialize_score(score: Score) -> Metadata:
    """Return the fields of `score` under the keys that saved files and `train --json` both use."""
    return {
        "metric": score.metric,
        "value": score.value,
        "baseline": score.baseline,
        "rows": score.rows,
        "log_loss": score.log_loss,
        "baseline_log_loss": score.baseline_log_loss,
        "auc": score.auc,
        "class_rows": score.class_rows,
        "recall": score.recall,
        "precision": score.precision,
    }


def _deserialize_score(metadata: Metadata) -> Score:
    return Score(
        metric=metadata["metric"],
        value=metadata["value"],
        baseline=metadata["baseline"],
        rows=metadata["rows"],
        log_loss=metadata.get("log_loss"),
        baseline_log_loss=metadata.get("baseline_log_loss"),
        auc=metadata.get("auc"),
        class_rows=metadata.get("class_rows", ()),
        recall=metadata.get("recall", ()),
        precision=metadata.get("precision", ()),
    )


def _get_target_prefix(target_index: int) -> str:
    return f"target {target_index}/" if target_index else ""


def _serialize_column_format(column_format: ColumnFormat) -> Metadata:
    return {
        "decimal": column_format.decimal,
        "marks": column_format.known_separators,
        "unit": column_format.unit,
        "percent": column_format.percent,
        "date_order": column_format.date_order,
        "first_year": column_format.first_year,
        "has_short_years": column_format.has_two_digit_years,
        "zone": column_format.zone,
    }


def _deserialize_column_format(metadata: Metadata) -> ColumnFormat:
    return ColumnFormat(
        decimal=metadata.get("decimal"),
        known_separators=metadata.get("marks"),
        unit=metadata.get("unit"),
        percent=metadata.get("percent"),
        date_order=metadata.get("date_order"),
        first_year=metadata.get("first_year"),
        has_two_digit_years=metadata.get("has_short_years", False),
        zone=metadata.get("zone"),
    )


def _serialize_column(column: Column) -> Metadata:
    return {
        "name": column.name,
        "kind": column.kind,
        "has_gaps": column.has_missing,
        "writing": _serialize_column_format(column.column_format),
        "categories": column.categories,
    }


def _deserialize_column(metadata: Metadata) -> Column:
    return Column(
        name=metadata["name"],
        kind=metadata["kind"],
        has_missing=metadata["has_gaps"],
        column_format=_deserialize_column_format(metadata["writing"]),
        categories=metadata.get("categories", []),
    )


def _serialize_target_model(target_model: TargetModel) -> FileContents:
    target = target_model.target
    arrays, predictor_metadata = _serialize_predictor(target_model.predictor)
    metadata = {
        "target": {
            "name": target.name,
            "classes": target.classes,
            "writing": _serialize_column_format(target.column_format),
        },
        "predictor": predictor_metadata,
        "validation": None if target_model.validation is None else serialize_score(target_model.validation),
        "method": target_model.validation_method,
        "stricter": {key: serialize_score(score) for key, score in target_model.split_scores.items()},
        "importance": target_model.importance,
        "leaks": target_model.leaks,
    }
    return FileContents(arrays, metadata)


def _deserialize_target_model(contents: FileContents, columns: Sequence[Column]) -> TargetModel:
    arrays, metadata = contents
    target = Target(
        name=metadata["target"]["name"],
        classes=metadata["target"]["classes"],
        column_format=_deserialize_column_format(metadata["target"]["writing"]),
    )
    target_model = TargetModel(
        target=target,
        predictor=_deserialize_predictor(FileContents(arrays, metadata["predictor"]), columns, target.output_count),
        validation=_deserialize_score(metadata["validation"]) if metadata["validation"] else None,
        validation_method=metadata["method"],
        importance=metadata.get("importance", {}),
        leaks=metadata.get("leaks", {}),
    )
    for key, entry in metadata["stricter"].items():
        if key.startswith(TIME_SPLIT_KEY_PREFIX):
            target_model.time_split_scores[key] = _deserialize_score(entry)
        else:
            target_model.group_split_scores[key] = _deserialize_score(entry)
    return target_model


def _serialize_predictor(predictor: Predictor) -> FileContents:
    arrays, ensemble_metadata = _serialize_ensemble(predictor.ensemble)
    if predictor.ranges is not None:
        arrays |= add_prefix("ranges/", _serialize_ranges(predictor.ranges))
    error_model_metadata = None
    if predictor.interval_model is not None:
        error_model_arrays, error_model_metadata = _serialize_ensemble(predictor.interval_model.error_model)
        arrays |= add_prefix("spread/", error_model_arrays)
        arrays["ratios"] = predictor.interval_model.normalized_errors
    metadata = {"ensemble": ensemble_metadata, "class_weights": predictor.class_weights, "spread": error_model_metadata}
    return FileContents(arrays, metadata)


def _deserialize_predictor(contents: FileContents, columns: Sequence[Column], output_count: int) -> Predictor:
    arrays, metadata = contents
    numeric_count = len(get_numeric_feature_names(columns))
    category_counts = get_category_counts(columns)
    ensemble = _deserialize_ensemble(
        FileContents(arrays, metadata["ensemble"]), numeric_count, category_counts, output_count
    )
    predictor = Predictor(ensemble, class_weights=metadata["class_weights"])
    range_arrays = contents.select_arrays("ranges/")
    if range_arrays:
        predictor.ranges = _deserialize_ranges(range_arrays, numeric_count)
    if metadata["spread"] is not None:
        # The error model takes the point prediction as an additional numeric feature.
        error_model_contents = FileContents(contents.select_arrays("spread/"), metadata["spread"])
        error_model = _deserialize_ensemble(error_model_contents, numeric_count + 1, category_counts, output_count=1)
        predictor.interval_model = IntervalModel(error_model, arrays["ratios"])
    return predictor


def _serialize_ranges(ranges: FeatureRanges) -> dict[str, Array]:
    return {
        "seen": ranges.observed_bounds,
        "expected": ranges.expected_bounds,
        "credible": ranges.outlier_bounds,
        "slope": ranges.slopes,
        "reach": ranges.extrapolation_limits,
        "dates": ranges.date_indices,
    }


def _deserialize_ranges(arrays: dict[str, Array], numeric_count: int) -> FeatureRanges:
    ranges = FeatureRanges(
        observed_bounds=arrays["seen"],
        expected_bounds=arrays["expected"],
        outlier_bounds=arrays["credible"],
        slopes=arrays["slope"],
        extrapolation_limits=arrays["reach"],
        date_indices=arrays["dates"],
    )
    shape_checks = [
        ("observed_bounds", ranges.observed_bounds, (2, numeric_count)),
        ("expected_bounds", ranges.expected_bounds, (2, numeric_count)),
        ("outlier_bounds", ranges.outlier_bounds, (2, numeric_count)),
        ("slopes", ranges.slopes, (numeric_count,)),
        ("extrapolation_limits", ranges.extrapolation_limits, (numeric_count,)),
    ]
    for name, array, expected_shape in shape_checks:
        if array.shape != expected_shape:
            raise ValueError(f"the feature ranges' {name} have shape {array.shape}, expected {expected_shape}")
    # A date is followed by its day of the year, so it cannot be the last feature.
    if ranges.date_indices.dtype != np.int64 or not np.isin(ranges.date_indices, range(numeric_count - 1)).all():
        raise ValueError(
            f"the feature ranges' date_indices must be int64 in [0, {numeric_count - 1}), got {ranges.date_indices!r}"
        )
    return ranges


def _serialize_ensemble(ensemble: Ensemble) -> FileContents:
    arrays: dict[str, Array] = {}
    member_entries = []
    # An encoder is stored once, under the index of the first member that uses it.
    encoder_indices: dict[int, int] = {}
    for index, member in enumerate(ensemble.members):
        arrays |= add_prefix(f"{index}/net/", member.network.state_dict())
        encoder_index = encoder_indices.setdefault(id(member.encoder), index)
        if encoder_index == index:
            arrays |= add_prefix(f"{index}/encoder/", _serialize_encoder(member.encoder))
        entry = {
            "sizes": member.layer_sizes,
            "activation": member.activation,
            "gives_log": member.has_log_link,
            "share": member.blend_weight,
            "encoder": encoder_index,
            "is_robust": member.encoder.is_robust,
        }
        member_entries.append(entry)
    metadata = {
        "members": member_entries,
        "centre": ensemble.target_center,
        "scale": ensemble.target_scale,
        "floor": ensemble.min_prediction,
        "offsets": ensemble.logit_offsets,
    }
    return FileContents(arrays, metadata)


def _deserialize_ensemble(
    contents: FileContents, numeric_count: int, category_counts: Sequence[int], output_count: int
) -> Ensemble:
    _, metadata = contents
    members = []
    encoders = {}
    for index, entry in enumerate(metadata["members"]):
        if entry["encoder"] == index:
            encoders[index] = _deserialize_encoder(
                contents.select_arrays(f"{index}/encoder/"), bool(entry["is_robust"])
            )
            _validate_encoder(encoders[index], numeric_count, category_counts)
        encoder = encoders[entry["encoder"]]
        state_dict = contents.select_arrays(f"{index}/net/")
        layer_sizes = [encoder.width, *entry["sizes"][1:-1], output_count]
        # This check precedes `build_network`, so that invalid sizes cannot allocate a huge network.
        expected_count = sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(layer_sizes))
        actual_count = sum(array.size for array in state_dict.values())
        if actual_count != expected_count:
            raise ValueError(
                f"member {index} has {actual_count} weights, expected {expected_count} for layer sizes {layer_sizes}"
            )
        if entry["share"]:
            network = build_network(state_dict, layer_sizes, entry["activation"])
            member = Member(encoder, network, layer_sizes, entry["activation"], entry["gives_log"], entry["share"])
            members.append(member)
    if not members:
        raise ValueError("the ensemble has no member with a nonzero blend weight")
    return Ensemble(
        members=members,
        target_center=metadata.get("centre", 0.0),
        target_scale=metadata.get("scale", 1.0),
        min_prediction=metadata.get("floor"),
        logit_offsets=metadata.get("offsets"),
    )


def _serialize_encoder(encoder: Encoder) -> dict[str, Array]:
    return {
        "median": encoder.medians,
        "mean": encoder.centers,
        "spread": encoder.scales,
        "source": encoder.bin_features,
        "foot": encoder.bin_lower_edges,
        "top": encoder.bin_upper_edges,
        "offset": encoder.bin_means,
        "height": encoder.bin_scales,
        "flagged": encoder.missing_indicator_features,
        "categories": encoder.category_counts,
    }


def _deserialize_encoder(arrays: dict[str, Array], is_robust: bool) -> Encoder:
    return Encoder(
        medians=arrays["median"],
        centers=arrays["mean"],
        scales=arrays["spread"],
        bin_features=arrays["source"],
        bin_lower_edges=arrays["foot"],
        bin_upper_edges=arrays["top"],
        bin_means=arrays["offset"],
        bin_scales=arrays["height"],
        missing_indicator_features=arrays["flagged"],
        category_counts=arrays["categories"],
        is_robust=is_robust,
    )


def _validate_encoder(encoder: Encoder, numeric_count: int, category_counts: Sequence[int]) -> None:
    feature_indices = np.concatenate([encoder.bin_features, encoder.missing_indicator_features])
    bin_arrays = (
        encoder.bin_features,
        encoder.bin_lower_edges,
        encoder.bin_upper_edges,
        encoder.bin_means,
        encoder.bin_scales,
    )
    is_valid = (
        encoder.medians.shape == encoder.centers.shape == encoder.scales.shape == (numeric_count,)
        and all(array.shape == (encoder.bin_features.size,) for array in bin_arrays)
        and feature_indices.dtype == np.int64
        and np.isin(feature_indices, range(numeric_count)).all()
        and encoder.category_counts.tolist() == list(category_counts)
    )
    if not is_valid:
        raise ValueError(
            f"an encoder does not match the columns: expected {numeric_count} numeric features and category counts "
            f"{list(category_counts)}"
        )
