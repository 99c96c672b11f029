"""Support for recent Python features in user code: `frozendict`, `lazy import` and deferred annotations."""

import builtins
import importlib
import math
import sys
import textwrap
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, optim, testing
from minigrad.testing.pickling import deserialize_object, serialize_object
from tests.helpers import assert_same_state, fit_model, make_bird_table, make_blobs, make_leaf, make_small_mlp

if TYPE_CHECKING:
    from minigrad import Tensor

requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="requires Python 3.15")
frozendict = getattr(builtins, "frozendict", None)
READ_ONLY_MAPPINGS = [MappingProxyType, pytest.param(frozendict, marks=requires_python_315, id="frozendict")]
ONES = np.ones(3)


class MappingModel(nn.Module):
    def __init__(self, mapping_type, seed=0):
        scale = nn.Parameter(np.ones(3))
        self.components = mapping_type(
            {"body": make_small_mlp(dropout=0.2, seed=seed), "head": mapping_type({"scale": scale})}
        )

    def forward(self, x):
        return self.components["body"](x) * self.components["head"]["scale"]


@pytest.mark.parametrize("mapping_type", READ_ONLY_MAPPINGS)
def test_layers_in_read_only_mapping_are_trained_and_saved(mapping_type, compile, tmp_path):
    expected = MappingModel(dict)
    actual = MappingModel(mapping_type)
    loaded_model = MappingModel(mapping_type, seed=1)
    fit_model(expected, compile=compile)
    fit_model(actual, compile=compile)
    mg.save(tmp_path / "model", actual)
    mg.load(tmp_path / "model", loaded_model)
    assert_same_state(loaded_model, expected)
    assert_array_equal(loaded_model.predict(make_blobs()[0]), expected.predict(make_blobs()[0]))


@pytest.mark.parametrize("mapping_type", READ_ONLY_MAPPINGS)
def test_compiled_step_detects_changes_in_read_only_mapping(mapping_type):
    config = mapping_type({"scales": [1.0], "dropout": nn.Dropout(1.0).eval()})
    step = mg.compile(lambda x: config["dropout"](x) * config["scales"][0])
    for scale in (1.0, 1.0, 1.0, 1.0, 3.0):
        config["scales"][0] = scale
        assert_array_equal(step(ONES).data, scale * ONES)
    config["dropout"].train()
    assert not step(ONES).data.any()


@pytest.mark.parametrize("mapping_type", READ_ONLY_MAPPINGS)
def test_table_model_reads_columns_from_read_only_mapping(mapping_type):
    columns = make_bird_table()[["kind", "length"]].to_dict("list")
    model = mg.tabular.train(mapping_type(columns), "kind", epochs=2, folds=2)
    assert_array_equal(model.predict_proba(mapping_type(columns)), model.predict_proba(columns))


def test_compiled_step_detects_changes_through_mapping_proxy():
    config = {"scale": 1.0}
    proxy = MappingProxyType(config)
    step = mg.compile(lambda x: x * proxy["scale"])
    step(ONES)
    config["scale"] = 3.0
    assert_array_equal(step(ONES).data, 3 * ONES)


@requires_python_315
def test_frozendict_arguments_and_results_share_one_recording():
    step = mg.compile(lambda batch: frozendict(y=batch["x"] * batch["scale"]))
    for scale in (1.0, 2.0, 3.0):
        result = step(frozendict(x=scale * ONES, scale=scale))
        assert type(result) is frozendict
        assert_array_equal(result["y"].data, scale**2 * ONES)
    assert step.recordings == 1


@requires_python_315
def test_optimizer_attribute_in_frozendict_is_saved():
    class StatefulSGD(optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=0.1)
            self.statistics = frozendict(total=np.zeros(2))

    source_optimizer = StatefulSGD([make_leaf(ONES)])
    restored_optimizer = StatefulSGD([make_leaf(ONES)])
    source_optimizer.statistics["total"][:] = 5
    restored_optimizer.load_state_dict(source_optimizer.state_dict())
    assert type(restored_optimizer.statistics) is frozendict
    assert restored_optimizer.statistics["total"].tolist() == [5, 5]


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """A function that writes each keyword argument to a module of that name, and imports the module `user_code`."""
    monkeypatch.syspath_prepend(tmp_path)

    def import_user_code(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        return importlib.import_module("user_code")

    yield import_user_code
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@requires_python_315
def test_compiled_step_uses_lazy_imports(import_source):
    module = import_source(
        user_code="""
            lazy import math
            lazy import not_installed
            lazy import user_config
            lazy from user_config import layer

            def step(x):
                if user_config.SCALE < 0:
                    not_installed.report()
                return layer(x) * math.sqrt(user_config.SCALE)
        """,
        user_config="""
            from minigrad import nn
            SCALE = 4.0
            layer = nn.Scale(3)
        """,
    )
    step = mg.compile(module.step)
    assert_array_equal(step(ONES).data, 2 * ONES)
    sys.modules["user_config"].SCALE = 9.0
    assert_array_equal(step(ONES).data, 3 * ONES)
    assert step.recordings == 2


LAZY_KERNELS = """
    lazy import math
    lazy import user_helpers
    lazy from math import sqrt
    from numba import njit
    import minigrad as mg
    from minigrad import optim

    class Sqrt(mg.Unary):
        def value(x):
            return sqrt(x)

    class SqrtRule(optim.Rule):
        lr: float = 1.0

        def update(self, w, g):
            return (w - self.lr * math.sqrt(g),)

    @njit
    def sqrt_kernel(w, g, lr, t):
        for i in range(w.size):
            w[i] -= lr * user_helpers.compute_sqrt(g[i])

    SqrtKernel = optim.from_kernel(sqrt_kernel, lr=1.0)

    @njit
    def compute_sqrt(x):
        return user_helpers.compute_sqrt(x)
"""
LAZY_HELPERS = """
    lazy import numpy as np
    from numba import njit

    @njit
    def compute_sqrt(x):
        return np.sqrt(x)
"""


@requires_python_315
@pytest.mark.parametrize("name", ["SqrtRule", "SqrtKernel"])
def test_optimizer_kernel_uses_lazy_imports(import_source, name):
    module = import_source(user_code=LAZY_KERNELS, user_helpers=LAZY_HELPERS)
    weight = make_leaf(ONES)
    optimizer = getattr(module, name)([weight])
    for _ in range(2):
        weight.grad = 4 * ONES
        optimizer.step()
    assert_array_equal(weight.data, -3 * ONES)


@requires_python_315
def test_elementwise_op_uses_lazy_imports(import_source):
    module = import_source(user_code=LAZY_KERNELS, user_helpers=LAZY_HELPERS)
    for _ in range(2):
        assert_allclose(mg.apply(module.Sqrt(), 2 * ONES).data, math.sqrt(2))


@requires_python_315
def test_function_check_resolves_lazy_imports(import_source):
    module = import_source(user_code=LAZY_KERNELS, user_helpers=LAZY_HELPERS)
    assert testing.check_function(module.compute_sqrt, np.sqrt, ONES).passed


@requires_python_315
def test_kernel_with_lazy_imports_can_be_sent_to_worker():
    namespace = {"__name__": "__main__"}
    exec("lazy import math\ndef compute_sqrt(x):\n    return math.sqrt(x)", namespace)
    assert deserialize_object(serialize_object(namespace["compute_sqrt"]))(4.0) == 2.0


def test_loss_annotation_may_be_imported_for_type_checking_only(tmp_path):
    def loss(prediction: Tensor, target) -> Tensor:
        return nn.cross_entropy(prediction, target)

    assert fit_model(make_small_mlp(), loss=loss, checkpoint=tmp_path / "run").loss == fit_model(make_small_mlp()).loss
