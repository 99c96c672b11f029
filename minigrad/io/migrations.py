"""Migrations that upgrade a file's metadata by one format version each. The arrays need no migration.

All keys and values are literals rather than imported constants, because they are fixed by files that already exist.
"""

from typing import Any

type Metadata = dict[str, Any]


def migrate_version_1(metadata: Metadata) -> Metadata:
    """Upgrade version 1 to version 2. A model file needs no change, since it lacks only optional entries."""
    ensemble = metadata.get("ensemble", {})
    if "sizes" in ensemble:  # The earliest table models store one list of layer sizes for all members.
        layer_sizes = [0, *ensemble.pop("sizes")]  # The input size is a placeholder: the encoder determines it.
        ensemble["members"] = [member | {"sizes": layer_sizes} for member in ensemble["members"]]
    if metadata.get("kind") == "checkpoint":
        return _migrate_version_1_checkpoint(metadata)
    return metadata


def _migrate_version_1_checkpoint(metadata: Metadata) -> Metadata:
    """Move the metrics into the history, and add the run configuration that the saved state determines."""
    optimizer = metadata["optimizer"]
    history = metadata["history"]
    metric_strings = metadata.pop("metrics", {})
    history["metrics"] = {name: list(map(float, values)) for name, values in metric_strings.items()}

    groups = optimizer["param_groups"]
    parameter_names = [[optimizer["parameters"][index] for index in group["params"]] for group in groups]
    optimizer_config: Metadata = {"parameter groups": parameter_names}
    for group_index, group in enumerate(groups):
        for name, value in group.items():
            if name != "params" and not isinstance(value, str):
                # A schedule was saved as None. It becomes a schedule with no recorded samples.
                key = f"{name} in group {group_index}"
                optimizer_config[key] = {"steps": [], "rates": []} if value is None else value

    # history["lr"] contains the learning rate of group 0 at the end of each epoch.
    initial_config = {}
    if "lr" in groups[0]:
        steps_per_epoch = history["steps"] // len(history["lr"])
        first_epoch_end_step = optimizer["steps"] - history["steps"] + steps_per_epoch
        initial_config["lr in group 0"] = {"steps": [first_epoch_end_step], "rates": history["lr"][:1]}
        if groups[0]["lr"] is None:
            optimizer_config["lr in group 0"] = {"steps": [optimizer["steps"]], "rates": history["lr"][-1:]}

    return metadata | {
        "settings": metadata["settings"] | {"optimizer": optimizer["optimizer"]} | optimizer_config,
        "at_start": initial_config,
        "unknown_at_start": [key for key in optimizer_config if key not in initial_config],
    }


def migrate_version_2(metadata: Metadata) -> Metadata:
    """Upgrade version 2 to version 3: add to a table model the column formats that version 2 hard-coded.

    Options that version 2 did not record stay unset, so they are inferred from each input file.
    """
    if metadata.get("kind") != "table model":
        return metadata
    number_format = {"unit": "", "percent": "share"}
    columns_with_missing_values = {name for name, summary in metadata["accounts"] if summary.endswith(" missing")}
    for column in metadata["columns"]:
        date_format = {"date_order": column.pop("date_order"), "first_year": 1969, "zone": "UTC"}
        column["writing"] = {"number": number_format, "date": date_format, "category": {}}[column["kind"]]
        column["has_gaps"] = column["name"] in columns_with_missing_values
    del metadata["target"]["is_numeric"]
    metadata["target"]["writing"] = number_format
    return metadata


def migrate_version_3(metadata: Metadata) -> Metadata:
    """Upgrade version 3 to version 4: convert a table model to the layout for multiple targets.

    The result has one target, one encoder per member, and no feature ranges, prediction intervals or importances.
    """
    if metadata.get("kind") != "table model":
        return metadata
    ensemble = metadata.pop("ensemble")
    for index, member in enumerate(ensemble["members"]):
        member |= {"encoder": index, "is_robust": False, "gives_log": False}
    target_model = {
        "target": metadata.pop("target"),
        "validation": metadata.pop("validation"),
        "predictor": {"ensemble": ensemble, "class_weights": None, "spread": None},
        "method": "Each row was predicted by nets that were not trained on it, though it helped to tune them.",
        "stricter": {},
    }
    return metadata | {"goals": [target_model]}


# MIGRATIONS[i] upgrades version i + 1.
MIGRATIONS = (migrate_version_1, migrate_version_2, migrate_version_3)
