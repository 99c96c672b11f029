"""Execution of exported graphs with ONNX Runtime."""

import pandas as pd

from tests.helpers import import_onnxruntime


def run_onnx(model_bytes, table):
    """Run a serialized graph on the columns of a DataFrame, and return the list of outputs."""

    def convert_column(column):
        if column.dtype.kind == "M":
            return ((column - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
        return column.to_numpy(float) if column.dtype.kind in "iuf" else column.fillna("").to_numpy(object)

    session = import_onnxruntime().InferenceSession(model_bytes)
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    return session.run(None, {name: convert_column(table[name])[:, None] for name in input_names})
