"""Write pytorch_fits.json: short float64 training runs of PyTorch, for test_pytorch_parity.py.

Run `python tests/data/record_pytorch.py` with the `bench` extra installed. It does not import minigrad.
"""

import json
from pathlib import Path

import torch
from torch import nn

ROW_COUNT = 22  # not a multiple of BATCH_SIZE, so that the last batch is partial
BATCH_SIZE = 8
EPOCH_COUNT = 4


def make_case(*hidden_layers, output_size=3, loss="cross_entropy", bias=True, **options):
    """Return the configuration of one run. Each layer is a pair of a class name and keyword arguments."""
    input_layer = ("Linear", {"in_features": 4, "out_features": 5, "bias": bias})
    layers = [
        input_layer,
        *(hidden_layers or [("Tanh", {})]),
        ("Linear", {"in_features": 5, "out_features": output_size}),
    ]
    defaults = {"loss_options": {}, "optimizer": ("Adam", {"lr": 0.05}), "weighted": False, "clip_norm": None}
    return {"layers": layers, "loss": loss, **defaults, **options}


def make_norm_case(name, **arguments):
    """Return a case with the normalization layer `name`, trained with SGD."""
    # The batch mean cancels the bias before it. Its gradient is only rounding error, which Adam would amplify.
    return make_case((name, arguments), ("ReLU", {}), optimizer=("SGD", {"lr": 0.1, "momentum": 0.9}))


ELEMENTWISE_LOSSES = ["mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits"]
CASES = {
    **{name: make_case((name, {})) for name in ["ReLU", "LeakyReLU", "Tanh", "Sigmoid", "GELU", "SiLU"]},
    "LeakyReLU steep": make_case(("LeakyReLU", {"negative_slope": 0.3})),
    "GELU tanh": make_case(("GELU", {"approximate": "tanh"})),
    "Linear without bias": make_case(bias=False),
    "LayerNorm": make_norm_case("LayerNorm", normalized_shape=5),
    "LayerNorm bare": make_norm_case("LayerNorm", normalized_shape=5, eps=0.1, elementwise_affine=False),
    "BatchNorm1d": make_norm_case("BatchNorm1d", num_features=5),
    "BatchNorm1d cumulative": make_norm_case("BatchNorm1d", num_features=5, momentum=None, affine=False),
    "BatchNorm1d untracked": make_norm_case("BatchNorm1d", num_features=5, track_running_stats=False),
    **{name: make_case(loss=name) for name in ELEMENTWISE_LOSSES},
    **{f"{name} weighted column": make_case(loss=name, output_size=1, weighted=True) for name in ELEMENTWISE_LOSSES},
    "mse_loss weighted": make_case(loss="mse_loss", weighted=True),
    "huber_loss narrow": make_case(loss="huber_loss", loss_options={"delta": 0.2}),
    "cross_entropy smoothed weighted": make_case(loss_options={"label_smoothing": 0.1}, weighted=True),
    "clipped": make_case(clip_norm=0.3, optimizer=("SGD", {"lr": 0.5})),
}


def record_fit(case):
    """Train the model of `case`, and return `case` with the data, the weights, the losses and the predictions added."""
    torch.manual_seed(0)
    model = nn.Sequential(*(getattr(nn, name)(**arguments) for name, arguments in case["layers"]))
    output_size = model[-1].out_features
    X = torch.randn(ROW_COUNT, 4)
    if case["loss"] == "cross_entropy":
        y = torch.randint(output_size, (ROW_COUNT,))
    else:
        y = torch.rand(ROW_COUNT, output_size).squeeze(1)
    weights = 5 * torch.rand(ROW_COUNT) if case["weighted"] else torch.ones(ROW_COUNT)
    initial_state = {name: value.tolist() for name, value in model.state_dict().items()}

    name, hyperparameters = case["optimizer"]
    optimizer = getattr(torch.optim, name)(model.parameters(), **hyperparameters)
    loss_function = getattr(nn.functional, case["loss"])
    losses = []
    for _ in range(EPOCH_COUNT):
        losses.append(0.0)
        batched_tensors = [tensor.split(BATCH_SIZE) for tensor in (X, y, weights / weights.mean())]
        for x, target, weight in zip(*batched_tensors, strict=True):
            optimizer.zero_grad()
            element_losses = loss_function(model(x).squeeze(1), target, reduction="none", **case["loss_options"])
            loss = (element_losses.reshape(len(x), -1) * weight[:, None]).mean()
            loss.backward()
            if case["clip_norm"] is not None:
                nn.utils.clip_grad_norm_(model.parameters(), case["clip_norm"])
            optimizer.step()
            losses[-1] += loss.item() * len(x) / ROW_COUNT

    data = {"X": X.tolist(), "y": y.tolist(), "sample_weight": weights.tolist() if case["weighted"] else None}
    final_state = {name: value.tolist() for name, value in model.state_dict().items()}
    results = {"start": initial_state, "end": final_state, "losses": losses, "prediction": model.eval()(X).tolist()}
    return case | data | results


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    runs = {name: record_fit(case) for name, case in CASES.items()}
    recording = {
        "source": f"PyTorch {torch.__version__}",
        "batch_size": BATCH_SIZE,
        "epochs": EPOCH_COUNT,
        "runs": runs,
    }
    Path(__file__).with_name("pytorch_fits.json").write_text(json.dumps(recording) + "\n")
