"""Compare the accuracy that Adam, SOAP and L-BFGS reach in equal time, solving u″ = −sin x with u(±π) = 0."""

import time

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

TIME_BUDGET = 2.0  # seconds per run
SEEDS = [0, 1, 2]
LEARNING_RATES = {"Adam": 0.01, "SOAP": 0.003}  # selected from 0.001, 0.003, 0.01 and 0.03, on another seed
COLLOCATION_POINTS = np.linspace(-np.pi, np.pi, 64)[:, None]
BOUNDARY_POINTS = np.array([[-np.pi], [np.pi]])
TEST_POINTS = np.linspace(-np.pi, np.pi, 500)[:, None]


def make_closure(model, loss_scale):
    """Return a function that computes the scaled loss and its gradients."""

    def closure():
        model.zero_grad()
        x = mg.tensor(COLLOCATION_POINTS, requires_grad=True)
        du_dx = mg.grad(model(x).sum(), x)
        d2u_dx2 = mg.grad(du_dx.sum(), x)
        residual_loss = ((d2u_dx2 + x.sin()) ** 2).mean()
        boundary_loss = (model(BOUNDARY_POINTS) ** 2).mean()
        loss = loss_scale * (residual_loss + boundary_loss)
        loss.backward()
        return loss

    return closure


def make_step_function(optimizer_name, model, loss_scale):
    """Return a function that runs several optimizer steps. Its argument is the elapsed fraction of `TIME_BUDGET`."""
    closure = make_closure(model, loss_scale)
    if optimizer_name == "LBFGS":
        optimizer = optim.LBFGS(model.parameters(), tolerance_grad=0, tolerance_change=0)
        compiled_closure = mg.compile(closure)
        return lambda elapsed_fraction: optimizer.step(compiled_closure)

    optimizer = optim.find_rule(optimizer_name)(model.parameters(), weight_decay=0)
    train_step = mg.compile(lambda _: optimizer.step(closure))

    def run_steps(elapsed_fraction):
        optimizer.lr = LEARNING_RATES[optimizer_name] * (1 + np.cos(np.pi * elapsed_fraction)) / 2  # cosine decay
        train_step.scan(np.zeros(50))  # 50 steps; the array sets only the step count

    return run_steps


def count_correct_digits(model):
    """Return −log₁₀ of the maximum error against the exact solution, sin x."""
    max_error = np.abs(model.predict(TEST_POINTS) - np.sin(TEST_POINTS)).max()
    return -np.log10(max_error)


def measure_convergence(optimizer_name, loss_scale, seed):
    """Return rows of (elapsed seconds, correct digits). The time excludes compilation and evaluation."""
    model = nn.MLP([1, 32, 32, 1], "tanh", seed=seed, dtype=np.float64)
    run_steps = make_step_function(optimizer_name, model, loss_scale)
    # Warm up, so that compilation happens before the timed loop.
    count_correct_digits(model)
    run_steps(0.0)

    elapsed_time = 0.0
    curve = []
    while elapsed_time < TIME_BUDGET:
        start_time = time.monotonic()
        run_steps(elapsed_time / TIME_BUDGET)
        elapsed_time += time.monotonic() - start_time
        curve.append((elapsed_time, count_correct_digits(model)))
    return np.array(curve)


# Each optimizer has an absolute threshold: eps in Adam and SOAP, and a minimum curvature in L-BFGS.
# Scaling the loss up does not move its minimum, but keeps the gradients above those thresholds for longer.
curves = {}
median_digits = {}
for loss_scale in (1, 1e8):
    for name in ("Adam", "SOAP", "LBFGS"):
        curves[name, loss_scale] = [measure_convergence(name, loss_scale, seed) for seed in SEEDS]
        final_digits = [curve[-1, 1] for curve in curves[name, loss_scale]]
        median_digits[name, loss_scale] = np.median(final_digits)
        per_seed_text = ", ".join(f"{digits:.1f}" for digits in final_digits)
        print(
            f"{name:5} with loss scale {loss_scale:.0e}: "
            f"{median_digits[name, loss_scale]:.1f} digits in {TIME_BUDGET:g} s ({per_seed_text})"
        )

figure, (unscaled_axes, scaled_axes) = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
for (name, loss_scale), seed_curves in curves.items():
    # Pool the seeds, sort by time, and plot the median of each of up to 60 bins.
    points = np.concatenate(seed_curves)
    points = points[points[:, 0].argsort()]
    bins = np.array_split(points, min(60, len(points)))
    medians = np.array([np.median(bin_points, axis=0) for bin_points in bins])
    axes = unscaled_axes if loss_scale == 1 else scaled_axes
    axes.plot(*medians.T, label=name)
unscaled_axes.set(xlabel="seconds", ylabel="correct digits of u", title="Unscaled loss")
scaled_axes.set(xlabel="seconds", title="Loss scaled by 10⁸")
figure.legend(handles=unscaled_axes.get_lines(), loc="outside upper center", ncols=3, frameon=False)
figure.savefig("digits_of_accuracy.png")
