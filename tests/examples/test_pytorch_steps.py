"""Compare the examples' training steps, and second derivatives, with PyTorch results from record_pytorch_steps.py."""

import json
import runpy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.data import example_inputs
from tests.helpers import DATA_DIRECTORY, PROJECT_ROOT

RECORDING = json.loads((DATA_DIRECTORY / "pytorch_steps.json").read_text())
X = np.array(RECORDING["x"])
TARGET = np.array(RECORDING["target"])


def load_float64_example(example):
    """Return the example's `train_step` and model, converted to float64 and set to the recorded initial weights."""
    train_step = runpy.run_path(PROJECT_ROOT / "examples" / f"{example}.py")["train_step"]
    namespace = train_step.__wrapped__.__globals__
    for model in (namespace[name] for name in ("model", "target_model") if name in namespace):
        for module in model.modules():
            for name in [name for name, member in vars(module).items() if isinstance(member, nn.Parameter)]:
                setattr(module, name, nn.Parameter(getattr(module, name), dtype=np.float64))
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        model.load_state_dict(example_inputs.make_initial_weights(shapes))
    namespace["optimizer"] = optim.Adam(namespace["model"].parameters(), lr=0.01)
    return train_step, namespace["model"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "compiled", "scan"])
@pytest.mark.parametrize("example", example_inputs.EXAMPLES)
def test_example_train_step_matches_pytorch(example, mode, monkeypatch):
    train_step, model = load_float64_example(example)
    expected = RECORDING["steps"][example]
    stacked_batches = example_inputs.make_batches(example, len(expected["losses"]))
    noise = mg.tensor(example_inputs.make_noise(len(stacked_batches[0])))
    noise_index = mg.tensor(-1, dtype=np.int64)

    def get_next_noise(shape):
        noise_index.data += 1
        return noise[noise_index]

    monkeypatch.setattr(mg, "randn", get_next_noise)
    if mode == "scan":
        losses = train_step.scan(*stacked_batches).data
    else:
        function = train_step.__wrapped__ if mode == "eager" else train_step
        losses = [function(*batch).item() for batch in zip(*stacked_batches, strict=True)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=1e-8)
    assert model.state_dict().keys() == expected["end"].keys()
    for name, array in model.state_dict().items():
        np.testing.assert_allclose(example_inputs.summarize_array(array), expected["end"][name], rtol=0, atol=1e-8)


FUNCTIONS = {
    **{"tanh": nn.Tanh(), "sigmoid": nn.Sigmoid(), "silu": nn.SiLU(), "gelu": nn.GELU(), "softplus": mg.softplus},
    **{"leaky_relu": nn.LeakyReLU(), "tanh_gelu": nn.GELU("tanh")},
    "layer_norm": nn.LayerNorm(4, dtype=np.float64),
    "batch_norm": nn.BatchNorm1d(4, dtype=np.float64),
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "std": lambda x: x.std(1, ddof=1),
    "norm": lambda x: x.norm(axis=0),
    "products": lambda x: (x @ x.T).cumsum(1)[[0, 0, 2]],
    "power": lambda x: (1 + x * x) ** x,
    "cross_entropy": lambda x: nn.cross_entropy(x, RECORDING["labels"], label_smoothing=0.1),
    **{
        name: lambda x, name=name: getattr(nn, name)(x, TARGET, reduction="none")
        for name in ("mse_loss", "huber_loss", "binary_cross_entropy_with_logits")
    },
}


@pytest.mark.parametrize("name", RECORDING["hessians"])
def test_second_derivatives_match_pytorch(name):
    def f(x):
        return FUNCTIONS[name](x).sin().sum()

    @mg.compile
    def compute_hessian_vector_product(v):
        x = mg.tensor(X, requires_grad=True)
        return mg.grad(mg.grad(f(x), x), x, v)

    expected = np.reshape(RECORDING["hessians"][name], (12, 3, 4))
    np.testing.assert_allclose(mg.hessian(f, X).reshape(12, 3, 4), expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(
        compute_hessian_vector_product.scan(np.eye(12).reshape(12, 3, 4)).data, expected, rtol=0, atol=1e-8
    )
