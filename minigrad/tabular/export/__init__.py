"""ONNX export of a table model. Each function mirrors a step of `TableModel.predict`, and the tests compare the two."""
