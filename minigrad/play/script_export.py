"""Exporting a run as a short Python script.

To prevent code injection, every user-supplied string is inserted with `repr`, and never into a comment.
"""

from collections.abc import Iterator

from minigrad import optim
from minigrad.play.config import INITIALIZATIONS, RunConfig
from minigrad.play.datasets import MAX_EVALUATION_ROWS, Dataset
from minigrad.play.optimizers import OptimizerConfig
from minigrad.play.trainer import Trainer, TrainerState, TrainingPhase

_SCRIPT_TEMPLATE = '''\
"""A training run exported from the minigrad playground.

After {step_count:,} steps the page showed a training loss of {training_loss:#.4g} and a test loss of {test_loss:#.4g}.
"""

{imports}import numpy as np

import minigrad as mg
from minigrad import nn, optim

{dataset_code}
{model_code}
rng = np.random.default_rng({seed})


def train_model(optimizer, step_count, batch_size, compile=True):
    def train_step(x, y):
        def compute_gradients():
            optimizer.zero_grad()
            loss = nn.{loss_name}(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(compute_gradients)

    train_step = mg.compile(train_step) if compile else train_step
    for _ in range(step_count):
        row_indices = rng.integers(len(X), size=batch_size) if batch_size else np.arange(len(X))
        train_step(X[row_indices], y[row_indices])


{training_code}
optimizer.eval()  # an optimizer that averages the weights copies the average into the model

for split, inputs, targets in [("training", X, y), ("test", X_test, y_test)]:
    print(f"{{split}} loss {{nn.{loss_name}(model(inputs{row_slice}), targets{row_slice}).item():#.4g}}")
'''


def generate_script(config: RunConfig, trainer: Trainer, state: TrainerState) -> str:
    """Return the source of a script that reproduces `state` and prints its losses."""
    dataset = trainer.dataset
    phases = state.phases or (trainer.phase,)
    specs = [phase.optimizer_config.spec for phase in phases]
    source_files = dict.fromkeys(spec.source_file for spec in specs if spec.source_file)
    if source_files:
        imports = "import runpy\nimport sys\n\n"
    elif dataset.table:
        imports = "import sys\n\n"
    else:
        imports = ""
    import_path_lines = [f"sys.path.insert(0, {str(path.parent)!r})" for path in source_files]
    return _SCRIPT_TEMPLATE.format(
        step_count=state.step,
        training_loss=state.training_metrics.loss,
        test_loss=state.test_metrics.loss,
        imports=imports,
        dataset_code=dataset.source_code,
        model_code="\n".join(_generate_model_lines(config, dataset)),
        seed=config.seed,
        loss_name="cross_entropy" if dataset.classes else "mse_loss",
        training_code="\n".join([*import_path_lines, *_generate_training_lines(phases, state.step)]),
        row_slice=f"[:{MAX_EVALUATION_ROWS}]" if len(dataset.X) > MAX_EVALUATION_ROWS else "",
    )


def generate_model_statement(config: RunConfig, dataset: Dataset) -> str:
    """Return the Python statement that creates the model."""
    return f"model = nn.MLP({config.get_layer_sizes(dataset)}, {config.activation!r}, seed={config.seed})"


def _generate_model_lines(config: RunConfig, dataset: Dataset) -> Iterator[str]:
    yield generate_model_statement(config, dataset)
    initialization = INITIALIZATIONS[config.initialization]
    if initialization is not None:
        yield "for layer in model[::2]:"
        yield f"    layer.weight.data *= {initialization.weight_scale}"
        yield f"    layer.bias.data[:] = {initialization.bias}"


def _generate_training_lines(phases: tuple[TrainingPhase, ...], last_step: int) -> Iterator[str]:
    end_steps = [*(phase.first_step for phase in phases[1:]), last_step]
    previous_phase = phases[0]
    for phase, end_step in zip(phases, end_steps, strict=True):
        if phase.is_new_optimizer:
            yield f"optimizer = {_generate_constructor_call(phase.optimizer_config)}"
        else:
            overrides = phase.optimizer_config.find_overrides(previous_phase.optimizer_config.hyperparameters)
            for name, value in overrides.items():
                yield f"optimizer.{name} = {value!r}"
        step_count = end_step - phase.first_step
        compile_argument = "" if phase.is_compiled else ", compile=False"
        yield f"train_model(optimizer, step_count={step_count}, batch_size={phase.batch_size}{compile_argument})"
        previous_phase = phase


def _generate_constructor_call(config: OptimizerConfig) -> str:
    spec = config.spec
    if spec.source_file:
        class_expression = f"optim.find_rule(runpy.run_path({str(spec.source_file)!r})[{spec.name!r}])"
    elif spec.name in optim.rules():
        class_expression = f"optim.{spec.name}"
    else:
        class_expression = f"optim.find_rule({spec.name!r})"
    keyword_arguments = "".join(f", {name}={value!r}" for name, value in config.find_overrides(spec.defaults).items())
    return f"{class_expression}(model.parameters(){keyword_arguments})"
