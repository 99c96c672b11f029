"""Time `tabular.compare` on the digits against the same 120 runs in PyTorch. Run it on an idle machine."""

import inspect
import time

import joblib
import numpy as np
from timing import format_number, print_table

from minigrad import optim, tabular
from minigrad.tabular.comparison.search import load_digits_table
from minigrad.tabular.comparison.task import DEFAULT_BATCH_SIZE, ComparisonTask
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.preprocessing.prepare import prepare_table
from minigrad.tabular.training.config import Recipe
from minigrad.tabular.training.optimizers import WARMUP_FRACTION

# The PyTorch class name and hyperparameters of each optimizer whose name differs in PyTorch.
PYTORCH_EQUIVALENTS = {
    "Momentum": ("SGD", {"momentum": 0.9}),
    "NAG": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "AMSGrad": ("Adam", {"amsgrad": True}),
}


def train_in_pytorch(task: ComparisonTask, optimizer_name: str, lr: float, seed: int) -> float:
    """Train with the model, data, schedule and validation of `tabular.compare`, and return the test accuracy."""
    import torch
    from torch.nn import Linear, ReLU, Sequential, functional

    torch.set_num_threads(1)  # PyTorch is fastest here with several single-threaded processes
    torch.manual_seed(seed)
    X, y = map(torch.tensor, task.training[:2])
    X_validation, y_validation = map(torch.tensor, task.validation[:2])
    X_test, y_test = map(torch.tensor, task.test[:2])
    model = Sequential(Linear(*task.layer_sizes[:2]), ReLU(), Linear(*task.layer_sizes[1:]))

    class_name, hyperparameters = PYTORCH_EQUIVALENTS.get(optimizer_name, (optimizer_name, {}))
    optimizer_class = getattr(torch.optim, class_name)
    options = {"fused": True} if "fused" in inspect.signature(optimizer_class).parameters else {}
    optimizer = optimizer_class(model.parameters(), lr=lr, **hyperparameters, **options)
    schedule = optim.schedules.cosine(
        lr, total_steps=task.step_count, warmup_steps=int(WARMUP_FRACTION * task.step_count)
    )

    step = 0
    for _ in range(task.epochs):
        for indices in torch.randperm(len(X)).split(task.batch_size):
            step += 1
            optimizer.param_groups[0]["lr"] = schedule(step)
            optimizer.zero_grad()
            functional.cross_entropy(model(X.index_select(0, indices)), y.index_select(0, indices)).backward()
            optimizer.step()
        with torch.no_grad():
            functional.cross_entropy(model(X_validation), y_validation).item()
    return (model(X_test).argmax(dim=1) == y_test).float().mean().item()


def main() -> None:
    """Print the total time and the mean test accuracy of both libraries."""
    table = load_digits_table()
    dataset = prepare_table(table, "digit", ParseOptions()).make_dataset()
    task = ComparisonTask.from_dataset(dataset, Recipe(batch_size=DEFAULT_BATCH_SIZE), seed=0)
    ranking = tabular.compare(table, "digit", progress=False).ranking  # this also warms the kernel cache
    search_runs = [(result.optimizer, lr, 0) for result in ranking for lr in result.rates]
    final_runs = [(result.optimizer, result.lr, 1 + seed) for result in ranking for seed in range(len(result.scores))]
    all_runs = search_runs + final_runs

    with joblib.Parallel(-1) as parallel:
        parallel(joblib.delayed(train_in_pytorch)(task, *run) for run in final_runs[:4])  # start the worker processes
        start_time = time.perf_counter()
        accuracies = parallel(joblib.delayed(train_in_pytorch)(task, *run) for run in all_runs)
        pytorch_seconds = time.perf_counter() - start_time
    pytorch_accuracy = np.mean(accuracies[len(search_runs) :])

    start_time = time.perf_counter()
    tabular.compare(table, "digit", progress=False)
    minigrad_seconds = time.perf_counter() - start_time
    minigrad_accuracy = np.mean([result.mean for result in ranking])

    time_ratio = minigrad_seconds / pytorch_seconds
    rows = [
        ["minigrad", format_number(minigrad_seconds), f"{time_ratio:.3f}", f"{minigrad_accuracy:.1%}"],
        ["PyTorch", format_number(pytorch_seconds), "1", f"{pytorch_accuracy:.1%}"],
    ]
    print_table(f"{len(all_runs)} runs", ["Library", "Seconds", "Ratio", "Mean test accuracy"], rows)


if __name__ == "__main__":
    main()
