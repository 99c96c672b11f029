"""Time one optimizer step on one float32 parameter, against PyTorch's fastest implementation and jitted optax."""

import argparse
import functools
import inspect
import os
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
import torch
from timing import Runner, format_number, measure_interleaved, print_table, select_fastest_variants

import minigrad as mg
from minigrad import optim

LR = 1e-3

# The closest PyTorch and optax equivalents of each optimizer. Neither library has the four proximal optimizers.
BASELINES = {
    "SGD": (torch.optim.SGD, optax.sgd),
    "Momentum": (functools.partial(torch.optim.SGD, momentum=0.9), functools.partial(optax.sgd, momentum=0.9)),
    "NAG": (
        functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    ),
    "Adagrad": (torch.optim.Adagrad, optax.adagrad),
    "Adadelta": (torch.optim.Adadelta, optax.adadelta),
    "RMSprop": (torch.optim.RMSprop, optax.rmsprop),
    "Adam": (torch.optim.Adam, optax.adam),
    "AMSGrad": (functools.partial(torch.optim.Adam, amsgrad=True), optax.amsgrad),
    "AdamW": (torch.optim.AdamW, optax.adamw),
    "Adamax": (torch.optim.Adamax, optax.adamax),
    "NAdam": (torch.optim.NAdam, optax.nadam),
    "RAdam": (torch.optim.RAdam, optax.radam),
}


def build_minigrad_runner(make_optimizer: type[optim.Optimizer], w: np.ndarray, g: np.ndarray) -> Runner:
    """Return a runner for which one repeat is one `step()` on the weights `w` with the gradient `g`."""
    parameter = mg.tensor(w, requires_grad=True)
    parameter.grad = g.copy()
    optimizer = make_optimizer([parameter], lr=LR)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            optimizer.step()

    return run_steps


def build_pytorch_runners(
    make_optimizer: Callable[..., torch.optim.Optimizer], w: np.ndarray, g: np.ndarray
) -> Iterator[Runner]:
    """Yield a runner for each of PyTorch's implementations, on one thread and on all cores."""

    def run_steps(optimizer: torch.optim.Optimizer, thread_count: int, step_count: int) -> None:
        torch.set_num_threads(thread_count)
        for _ in range(step_count):
            optimizer.step()

    variants = [{"foreach": False}, {"foreach": True}]
    if "fused" in inspect.signature(make_optimizer).parameters:
        variants.append({"fused": True})
    for options in variants:
        parameter = torch.tensor(w, requires_grad=True)
        parameter.grad = torch.tensor(g)
        optimizer = make_optimizer([parameter], lr=LR, **options)
        for thread_count in sorted({1, os.cpu_count() or 1}):
            yield functools.partial(run_steps, optimizer, thread_count)


def build_optax_runners(
    make_optimizer: Callable[[float], optax.GradientTransformation], w: np.ndarray, g: np.ndarray
) -> Iterator[Runner]:
    """Yield runners with and without buffer donation, which saves memory traffic but adds overhead to each call."""
    optimizer = make_optimizer(LR)
    grad = jax.numpy.array(g)

    def apply_update(params, state, grad):
        updates, state = optimizer.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    def run_steps(jitted_step: Callable, carry: list, step_count: int) -> None:
        params, state = carry
        for _ in range(step_count):
            params, state = jitted_step(params, state, grad)
        carry[:] = jax.block_until_ready((params, state))

    for donate_argnums in ((), (0, 1)):
        params = jax.numpy.array(w)
        jitted_step = jax.jit(apply_update, donate_argnums=donate_argnums)
        yield functools.partial(run_steps, jitted_step, [params, optimizer.init(params)])


def benchmark_optimizer(name: str, size: int, round_count: int) -> str:
    """Return a table cell with minigrad's microseconds per step, and its speedup over the fastest baseline."""
    w, g = np.random.default_rng(0).standard_normal((2, size), np.float32)
    runners = {("minigrad", 0): build_minigrad_runner(optim.rules()[name], w, g)}
    if name in BASELINES:
        pytorch_factory, optax_factory = BASELINES[name]
        for index, runner in enumerate(build_pytorch_runners(pytorch_factory, w, g)):
            runners["PyTorch", index] = runner
        for index, runner in enumerate(build_optax_runners(optax_factory, w, g)):
            runners["optax", index] = runner
    times = select_fastest_variants(measure_interleaved(runners, round_count, sample_seconds=0.06))
    minigrad_time = times.pop("minigrad")
    if not times:
        return format_number(minigrad_time * 1e6)
    fastest_baseline = min(times, key=times.get)
    return f"{format_number(minigrad_time * 1e6)} ({times[fastest_baseline] / minigrad_time:.2f}× {fastest_baseline})"


def main() -> None:
    """Print one row per optimizer, and one column per parameter size."""
    names = [*BASELINES, "AdagradDA", "FTRL", "ProximalAdagrad", "ProximalGD"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 100_000, 10_000_000])
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print_table(
        "Microseconds per step(), and the speedup over the faster baseline",
        ["Optimizer", *(f"{size:,} elements" for size in args.sizes)],
        [[name, *(benchmark_optimizer(name, size, args.rounds) for size in args.sizes)] for name in args.rules],
    )


if __name__ == "__main__":
    main()
