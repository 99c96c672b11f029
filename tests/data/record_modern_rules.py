"""Record float64 runs of optax and PyTorch into modern_rules.json. Requires the `bench` extra.

Each run trains a tanh network, whose weights are a tall, a wide and a square matrix and a vector. The gradients depend
on the weights, so an error in one step propagates to all later ones.
"""

import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import torch

jax.config.update("jax_enable_x64", True)

STEP_COUNT = 30
rng = np.random.default_rng(0)
X = rng.normal(size=(12, 3))
TARGET = rng.normal(size=(12, 2))
INITIAL_WEIGHTS = [rng.normal(size=shape) * 0.7 for shape in [(5, 3), (5,), (2, 5), (2, 2)]]


def compute_loss(weights, tanh, to_array):
    """Return the mean squared error, computed with one library's `tanh` and `to_array`."""
    w1, bias, w2, w3 = weights
    hidden = tanh(to_array(X) @ w1.T + bias)
    return ((hidden @ w2.T @ w3 - to_array(TARGET)) ** 2).mean()


def run_optax(optimizer, get_evaluation_weights=None, get_extra_args=lambda grad_fn: {}):
    """Return the weights after each step of an optax optimizer, and its evaluation weights or None."""
    grad_fn = jax.grad(lambda weights: compute_loss(weights, jax.numpy.tanh, jax.numpy.array))
    weights = list(map(jax.numpy.array, INITIAL_WEIGHTS))
    state = optimizer.init(weights)
    weight_trajectory = []
    for _ in range(STEP_COUNT):
        updates, state = optimizer.update(grad_fn(weights), state, weights, **get_extra_args(grad_fn))
        weights = optax.apply_updates(weights, updates)
        weight_trajectory.append(weights)
    evaluation_weights = get_evaluation_weights(state, weights) if get_evaluation_weights else None
    return weight_trajectory, evaluation_weights


def run_pytorch(build_optimizers, step_count=STEP_COUNT, after_step=lambda weights: None):
    """Return the weights after each step of the PyTorch optimizers, and None for the evaluation weights."""
    weights = [torch.tensor(w, requires_grad=True) for w in INITIAL_WEIGHTS]
    path = []
    optimizers = build_optimizers(weights)

    def closure():
        for w in weights:
            w.grad = None
        value = compute_loss(weights, torch.tanh, torch.tensor)
        value.backward()
        return value.detach()

    for _ in range(step_count):
        for index, optimizer in enumerate(optimizers):
            optimizer.step(None if index else closure)
        path.append([w.detach().numpy().copy() for w in weights])
        after_step(weights)
    return path, None


def run_muon(step_count=STEP_COUNT, **hyperparameters):
    """Run PyTorch's Muon on the matrices, and AdamW on the other weights."""
    adamw_options = {"lr": hyperparameters.get("lr", 1e-3), "weight_decay": hyperparameters.get("weight_decay", 0.1)}
    return run_pytorch(
        lambda weights: [
            torch.optim.Muon([w for w in weights if w.ndim == 2], **hyperparameters),
            torch.optim.AdamW([w for w in weights if w.ndim != 2], **adamw_options),
        ],
        step_count,
    )


def run_muon_in_float64(**hyperparameters):
    """Run Muon with its cast to bfloat16 disabled."""
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        return run_muon(**hyperparameters)


def run_lbfgs(step_count, **hyperparameters):
    """Run PyTorch's L-BFGS, by default with the strong Wolfe line search."""
    return run_pytorch(
        lambda weights: [torch.optim.LBFGS(weights, **{"line_search_fn": "strong_wolfe"} | hyperparameters)], step_count
    )


def run_averaged(decay):
    """Run PyTorch's Adam with an exponential moving average of the weights."""
    models = []

    def after_step(weights):
        if not models:
            update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
            models.append(
                torch.optim.swa_utils.AveragedModel(torch.nn.ParameterList(weights), multi_avg_fn=update_average)
            )
        models[0].update_parameters(torch.nn.ParameterList([w.detach() for w in weights]))

    path, _ = run_pytorch(lambda weights: [torch.optim.Adam(weights, lr=0.05)], after_step=after_step)
    return path, [w.detach().numpy() for w in models[0].parameters()]


def run_schedule_free(*arguments, **hyperparameters):
    """Run optax's schedule-free AdamW."""
    optimizer = optax.contrib.schedule_free_adamw(*arguments, **hyperparameters)
    return run_optax(optimizer, optax.contrib.schedule_free_eval_params)


def run_sam(base_optimizer, rho):
    """Run optax's SAM around `base_optimizer`."""
    optimizer = optax.contrib.sam(
        base_optimizer, optax.chain(optax.contrib.normalize(), optax.sgd(rho)), opaque_mode=True
    )
    return run_optax(optimizer, get_extra_args=lambda grad_fn: {"grad_fn": lambda weights, _: grad_fn(weights)})


def record_run(run_reference, name, **hyperparameters):
    """Return an entry of `RUNS`, for a reference whose hyperparameters have minigrad's names."""
    return name, hyperparameters, run_reference(**hyperparameters)


def run_prodigy(lr=1.0, **hyperparameters):
    """Run optax's Prodigy."""
    return run_optax(optax.contrib.prodigy(lr, **hyperparameters))


def run_adafactor(eps1=None, eps2=1e-3, **hyperparameters):
    """Run PyTorch's Adafactor."""
    return run_pytorch(lambda weights: [torch.optim.Adafactor(weights, eps=(eps1, eps2), **hyperparameters)])


def run_lamb(lr=1e-3, betas=(0.9, 0.999), **hyperparameters):
    """Run optax's LAMB."""
    return run_optax(optax.lamb(lr, *betas, **hyperparameters))


# optax computes the warm-up schedule in float32, so lr and warmup_steps are chosen to make it exact in float32.
SCHEDULE_FREE_OPTIONS = {
    "lr": 0.0625,
    "betas": (0.8, 0.95),
    "eps": 1e-3,
    "weight_decay": 0.1,
    "warmup_steps": 8,
    "weight_lr_power": 1,
}
RUNS = [
    ("Lion", {}, run_optax(optax.lion(1e-4))),
    ("Lion", {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.3}, run_optax(optax.lion(0.02, 0.8, 0.9, None, 0.3))),
    ("ScheduleFreeAdamW", {}, run_schedule_free()),
    ("ScheduleFreeAdamW", SCHEDULE_FREE_OPTIONS, run_schedule_free(0.0625, 8, 0.8, 0.95, 1e-3, 0.1, 1)),
    record_run(run_prodigy, "Prodigy"),
    record_run(run_prodigy, "Prodigy", lr=0.5, betas=(0.8, 0.9), beta3=0.7, eps=1e-3, estim_lr0=1e-3, weight_decay=0.1),
    record_run(run_prodigy, "Prodigy", estim_lr0=1e-4, estim_lr_coef=0.5, safeguard_warmup=True),
    record_run(run_muon_in_float64, "Muon"),
    record_run(run_muon_in_float64, "Muon", lr=0.02, momentum=0.8, nesterov=False, weight_decay=0, ns_steps=3),
    record_run(run_muon_in_float64, "Muon", lr=0.02, ns_coefficients=(2, -1.5, 0.5), adjust_lr_fn="match_rms_adamw"),
    ("LBFGS", {}, run_lbfgs(2)),
    ("LBFGS", {"max_iter": 4, "history_size": 3}, run_lbfgs(8, max_iter=4, history_size=3)),
    ("LBFGS", {"lr": 30, "max_iter": 3, "max_eval": 20}, run_lbfgs(6, lr=30, max_iter=3, max_eval=20)),
    ("LBFGS", {"lr": 0.002, "max_iter": 3, "max_eval": 9}, run_lbfgs(8, lr=0.002, max_iter=3, max_eval=9)),
    (
        "LBFGS",
        {"lr": 0.2, "max_iter": 3, "line_search_fn": None},
        run_lbfgs(5, lr=0.2, max_iter=3, line_search_fn=None),
    ),
    ("LBFGS", {"tolerance_change": 0.01}, run_lbfgs(4, tolerance_change=0.01)),
    ("SAM(SGD)", {"lr": 0.1}, run_sam(optax.sgd(0.1), 0.05)),
    ("SAM(Adam)", {"lr": 0.01, "rho": 0.3}, run_sam(optax.adam(0.01), 0.3)),
    ("Averaged(Adam)", {"lr": 0.05, "decay": 0.8}, run_averaged(0.8)),
    record_run(run_lamb, "LAMB"),
    record_run(run_lamb, "LAMB", lr=0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1),
    record_run(run_adafactor, "Adafactor"),
    record_run(run_adafactor, "Adafactor", lr=0.3, beta2_decay=-0.5, eps1=0.01, eps2=0.6, d=1.1, weight_decay=0.1),
]


def flatten_weights(weights):
    """Return all the weights as one list, or None if `weights` is None."""
    return None if weights is None else np.concatenate([np.ravel(w) for w in weights]).tolist()


def serialize_run(name, hyperparameters, run):
    """Return the JSON object of one run, with the weights after steps 1, 2 and 10 and after the last step."""
    path, evaluation_weights = run
    checkpoints = {step: flatten_weights(path[step - 1]) for step in (1, 2, 10, len(path)) if step <= len(path)}
    return {
        "rule": name,
        "settings": hyperparameters,
        "weights": checkpoints,
        "for_evaluation": flatten_weights(evaluation_weights),
    }


recording = {
    "versions": {"optax": optax.__version__, "torch": torch.__version__},
    "X": X.tolist(),
    "target": TARGET.tolist(),
    "start": [w.tolist() for w in INITIAL_WEIGHTS],
    "runs": [serialize_run(*run) for run in RUNS],
    "muon_in_bfloat16": flatten_weights(run_muon(1, lr=0.02, weight_decay=0)[0][0]),
}
Path(__file__).with_name("modern_rules.json").write_text(json.dumps(recording) + "\n")
