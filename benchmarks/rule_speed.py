"""Time a training step of a 64-128-128-10 MLP with each optimizer, against jitted optax and PyTorch."""

import argparse
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
import torch
from step_speed import BASELINES as CLASSIC_BASELINES
from timing import Runner, format_number, measure_interleaved, print_table, select_fastest_variants

import minigrad as mg
from minigrad import nn, optim

LAYER_SIZES = [64, 128, 128, 10]
BATCH_SIZE = 64
BATCH_COUNT = 28
LR = 1e-3
LBFGS_ITERATION_COUNT = 200

X, Y = mg.datasets.load_digits()
X = X.astype(np.float32)
Y = Y.astype(np.int64)
# Random labels, so that the gradients never vanish, and no optimizer benefits from zeros or stops early.
Y = np.random.default_rng(0).permutation(Y)
BATCH_SLICES = [slice(i * BATCH_SIZE, (i + 1) * BATCH_SIZE) for i in range(BATCH_COUNT)]


class TorchMuon:
    """Muon for the matrices and AdamW for the other parameters, since PyTorch's Muon accepts only matrices."""

    def __init__(self, params, lr):
        self.optimizers = [
            torch.optim.Muon([param for param in params if param.ndim == 2], lr=lr),
            torch.optim.AdamW([param for param in params if param.ndim != 2], lr=lr, fused=True),
        ]

    def step(self, closure):
        """Evaluate `closure`, and update the parameters."""
        closure()
        for optimizer in self.optimizers:
            optimizer.step()


class TorchAveraged:
    """PyTorch's Adam with an exponential moving average of the parameters."""

    def __init__(self, params, lr):
        self.params = params
        self.adam = torch.optim.Adam(params, lr=lr, fused=True)
        self.averages = [param.detach().clone() for param in params]
        self.update_averages = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)

    def step(self, closure):
        """Evaluate `closure`, and update the parameters."""
        self.adam.step(closure)
        self.update_averages(self.averages, self.params, None)


def make_optax_sam(lr):
    """Return optax's SAM around Adam."""
    ascent_optimizer = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return optax.contrib.sam(optax.adam(lr), ascent_optimizer, opaque_mode=True)


def make_optax_averaged(lr):
    """Return optax's Adam with an exponential moving average of the parameters."""
    adam = optax.adam(lr)
    ema = optax.ema(0.99, debias=False)

    def update(grads, state, params):
        adam_state, ema_state = state
        updates, adam_state = adam.update(grads, adam_state, params)
        _, ema_state = ema.update(optax.apply_updates(params, updates), ema_state)
        return updates, (adam_state, ema_state)

    return optax.GradientTransformation(lambda params: (adam.init(params), ema.init(params)), update)


BASELINES = CLASSIC_BASELINES | {
    "Lion": (None, optax.lion),
    "Muon": (TorchMuon, optax.contrib.muon),
    "ScheduleFreeAdamW": (None, optax.contrib.schedule_free_adamw),
    "Prodigy": (None, optax.contrib.prodigy),
    "SOAP": (None, None),
    "SAM": (None, make_optax_sam),
    "Averaged": (TorchAveraged, make_optax_averaged),
}


def build_minigrad_runner(name: str) -> Runner:
    """Return a runner for which one repeat is one compiled training step."""
    model = nn.MLP(LAYER_SIZES, seed=0)
    optimizer = optim.find_rule(name)(model.parameters(), lr=LR)
    batches = itertools.cycle(BATCH_SLICES)

    @mg.compile
    def train_step(x, y):
        def closure():
            optimizer.zero_grad()
            loss = nn.cross_entropy(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure)

    def run_steps(step_count: int) -> None:
        for batch_slice in itertools.islice(batches, step_count):
            train_step(X[batch_slice], Y[batch_slice])

    return run_steps


def make_initial_weights() -> list[np.ndarray]:
    """Return the initial weights and biases that all libraries use."""
    return [param.data for param in nn.MLP(LAYER_SIZES, seed=0).parameters()]


def compute_pytorch_gradients(params: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Run the forward and backward pass in PyTorch, and return the loss."""
    for param in params:
        param.grad = None
    for i in range(0, len(params), 2):
        x = torch.nn.functional.linear(x.relu() if i else x, params[i], params[i + 1])
    loss = torch.nn.functional.cross_entropy(x, y)
    loss.backward()
    return loss


def build_pytorch_runners(make_optimizer: Callable) -> Iterator[Runner]:
    """Yield runners for PyTorch's fastest implementation, on one thread and on all cores."""
    batches = itertools.cycle(
        [(torch.tensor(X[batch_slice]), torch.tensor(Y[batch_slice])) for batch_slice in BATCH_SLICES]
    )
    parameter_names = inspect.signature(make_optimizer).parameters
    options = {}
    if "fused" in parameter_names:
        options["fused"] = True
    elif "foreach" in parameter_names:
        options["foreach"] = True

    def run_steps(params: list, optimizer: torch.optim.Optimizer, thread_count: int, step_count: int) -> None:
        torch.set_num_threads(thread_count)
        for x, y in itertools.islice(batches, step_count):
            optimizer.step(functools.partial(compute_pytorch_gradients, params, x, y))

    for thread_count in sorted({1, os.cpu_count() or 1}):
        params = [torch.tensor(w, requires_grad=True) for w in make_initial_weights()]
        yield functools.partial(run_steps, params, make_optimizer(params, lr=LR, **options), thread_count)


def compute_jax_loss(params, x, y):
    """Return the MLP's cross-entropy loss in JAX."""
    for i in range(0, len(params), 2):
        x = (jax.nn.relu(x) if i else x) @ params[i].T + params[i + 1]
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


def build_optax_runners(optimizer: optax.GradientTransformation, get_extra_args: Callable) -> Iterator[Runner]:
    """Yield runners with and without buffer donation."""
    batches = itertools.cycle(
        [(jax.numpy.array(X[batch_slice]), jax.numpy.array(Y[batch_slice])) for batch_slice in BATCH_SLICES]
    )

    def train_step(params, state, x, y):
        loss, grads = jax.value_and_grad(compute_jax_loss)(params, x, y)
        updates, state = optimizer.update(grads, state, params, **get_extra_args(x, y))
        return optax.apply_updates(params, updates), state, loss

    def run_steps(jitted_step: Callable, carry: list, step_count: int) -> None:
        params, state = carry
        for x, y in itertools.islice(batches, step_count):
            params, state, _ = jitted_step(params, state, x, y)
        carry[:] = jax.block_until_ready((params, state))

    for donate_argnums in ((), (0, 1)):
        params = list(map(jax.numpy.array, make_initial_weights()))
        # Copy the state, because donated buffers must not alias each other.
        state = jax.tree.map(jax.numpy.array, optimizer.init(params))
        yield functools.partial(run_steps, jax.jit(train_step, donate_argnums=donate_argnums), [params, state])


def build_runners(name: str) -> dict[tuple[str, int], Runner]:
    """Return the runners for the optimizer `name`, keyed by (library, variant)."""
    pytorch_factory, optax_factory = BASELINES[name]

    def get_extra_args(x, y):
        return {"grad_fn": lambda params, _: jax.grad(compute_jax_loss)(params, x, y)} if name == "SAM" else {}

    runners = {("minigrad", 0): build_minigrad_runner(name)}
    if pytorch_factory:
        for index, runner in enumerate(build_pytorch_runners(pytorch_factory)):
            runners["PyTorch", index] = runner
    if optax_factory:
        for index, runner in enumerate(build_optax_runners(optax_factory(LR), get_extra_args)):
            runners["optax", index] = runner
    return runners


def build_lbfgs_runners() -> dict[tuple[str, int], Runner]:
    """Return the L-BFGS runners. L-BFGS needs a fixed loss, so one repeat is a complete run on the same 512 rows."""
    x = X[:512]
    y = Y[:512]
    initial_weights = make_initial_weights()
    hyperparameters = {
        "max_iter": LBFGS_ITERATION_COUNT,
        "tolerance_grad": 0,
        "tolerance_change": 0,
        "line_search_fn": "strong_wolfe",
    }
    model = nn.MLP(LAYER_SIZES, seed=0)

    @mg.compile
    def closure():
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        return loss

    def run_minigrad(repeat_count: int) -> None:
        for _ in range(repeat_count):
            for param, w in zip(model.parameters(), initial_weights, strict=True):
                param.data[...] = w
            optim.LBFGS(model.parameters(), **hyperparameters).step(closure)

    def run_pytorch(thread_count: int, repeat_count: int) -> None:
        torch.set_num_threads(thread_count)
        for _ in range(repeat_count):
            params = [torch.tensor(w, requires_grad=True) for w in initial_weights]
            pytorch_closure = functools.partial(compute_pytorch_gradients, params, torch.tensor(x), torch.tensor(y))
            torch.optim.LBFGS(params, **hyperparameters).step(pytorch_closure)

    solver = optax.lbfgs(memory_size=100)
    compute_loss = functools.partial(compute_jax_loss, x=jax.numpy.array(x), y=jax.numpy.array(y))

    @jax.jit
    def run_iteration(params, state):
        value, grad = optax.value_and_grad_from_state(compute_loss)(params, state=state)
        updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=compute_loss)
        return optax.apply_updates(params, updates), state

    def run_optax(repeat_count: int) -> None:
        for _ in range(repeat_count):
            params = list(map(jax.numpy.array, initial_weights))
            state = solver.init(params)
            for _ in range(LBFGS_ITERATION_COUNT):
                params, state = run_iteration(params, state)
            jax.block_until_ready(params)

    pytorch_runners = {
        ("PyTorch", thread_count): functools.partial(run_pytorch, thread_count)
        for thread_count in {1, os.cpu_count() or 1}
    }
    return {("minigrad", 0): run_minigrad, ("optax", 0): run_optax, **pytorch_runners}


def benchmark_optimizer(name: str, round_count: int) -> list[str]:
    """Return a table row with each library's microseconds per step, and minigrad's speedup."""
    runners = build_lbfgs_runners() if name == "LBFGS" else build_runners(name)
    steps_per_repeat = LBFGS_ITERATION_COUNT if name == "LBFGS" else 1
    times = select_fastest_variants(measure_interleaved(runners, round_count, sample_seconds=0.15))
    row = [name]
    for library in ("minigrad", "optax", "PyTorch"):
        row.append(format_number(times[library] / steps_per_repeat * 1e6) if library in times else "")
    minigrad_time = times.pop("minigrad")
    row.append(f"{min(times.values()) / minigrad_time:.1f}" if times else "")
    return row


def main() -> None:
    """Print one row per optimizer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=[*BASELINES, "LBFGS"], default=[*BASELINES, "LBFGS"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print_table(
        "Microseconds per step, with forward and backward, and minigrad's speedup over the faster baseline",
        ["Optimizer", "minigrad", "optax", "PyTorch", "Speedup"],
        [benchmark_optimizer(name, args.rounds) for name in args.rules],
    )


if __name__ == "__main__":
    main()
