"""Identification of an update rule from its weight trajectory.

The rule runs once, on gradients from 1e-9 to 100, a range that distinguishes the placements of eps. Each known rule
then receives the same gradients, with candidate hyperparameters taken from the subject's hyperparameters and code.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from minigrad import optim
from minigrad.arrays import FLOAT64, Array
from minigrad.introspection import get_signature
from minigrad.testing.base import CheckFailure, CheckOutcome, Note, Skipped, format_overrides, sample_normal
from minigrad.testing.known_variants import RULE_FAMILIES, STATE_NAMES, RuleFamily, Variant
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.optimizer_inputs import collect_numeric_constants, compute_step_count, iterate_overrides
from minigrad.testing.reference_comparison import matches_reference, run_reference_step

_PARAMETER_SHAPE = (4, 4)
_MAX_COMBINED_VARIANTS = 2
_MAX_CANDIDATES = 8
_COMMON_BETAS = (0.9, 0.99, 0.999)
_COMMON_EPS_VALUES = (1e-8, 1e-10, 1e-7, 1e-6, 0.0)


class RuleMatch(NamedTuple):
    """The display name of a matching known rule, and whether that rule is a common mistake."""

    name: str
    is_mistake: bool = False


class Trajectory(NamedTuple):
    """The gradient and tolerance of each step, and the weights before the first step and after each step."""

    gradients: Array
    weights: Array
    tolerances: Array

    def matches_step(self, step: int, next_w: Array) -> Array:
        """Return, for each row of `next_w`, whether it equals the weights after `step` within the tolerance."""
        return (np.abs(next_w - self.weights[step + 1]) <= self.tolerances[step]).all(axis=-1)


def check_identity(subject: RuleUnderTest) -> CheckOutcome:
    """Check that the steps do not match a common mistake, and report the known rule that they match, if any."""
    if subject.create_trial().optimizer.needs_closure:
        return Skipped("the rule computes its own gradients, so it cannot run on a fixed gradient sequence")
    match = identify_rule(subject)
    if match is None:
        return Note("The steps match no known rule.")
    message = f"The steps match {match.name}."
    if match.is_mistake and matches_reference(subject):
        return Note(f"{message} That is a common mistake, but the reference has it too.", match.name)
    if match.is_mistake:
        raise CheckFailure(message, "If that is intentional, waive this check.", match.name)
    if subject.reference is None:
        _check_disabled_terms(subject)
    return Note(message, match.name)


def identify_rule(subject: RuleUnderTest) -> RuleMatch | None:
    """Return the first known rule with the same trajectory. A built-in rule with the subject's name has priority."""
    trajectory = _record_trajectory(subject)
    if trajectory is None:
        return None
    builtin_rules = list(optim.rules().values())
    same_name_rules = [rule for rule in builtin_rules if rule.__name__.lower() == subject.name.lower()]
    return (
        _match_builtin_rules(subject, trajectory, same_name_rules)
        or _match_families(subject, trajectory)
        or _match_builtin_rules(subject, trajectory, builtin_rules)
    )


def _check_disabled_terms(subject: RuleUnderTest) -> None:
    """Identify the rule with each zero hyperparameter made nonzero, since 0 may disable an incorrect term."""
    defaults = subject.create_trial().get_hyperparameters()
    for overrides in iterate_overrides(subject):
        if len(overrides) != 1:
            continue
        ((name, value),) = overrides.items()
        if defaults[name] == 0 and type(value) is float:
            match = identify_rule(RuleUnderTest(subject.rule, None, {**subject.hyperparameters, **overrides}))
            if match is not None and match.is_mistake:
                raise CheckFailure(f"The steps{format_overrides(overrides)}, match {match.name}.", match=match.name)


def _record_trajectory(subject: RuleUnderTest) -> Trajectory | None:
    """Run the rule, and return its trajectory, or None if the weights are not finite or never change."""
    size = int(np.prod(_PARAMETER_SHAPE))
    gradients = (sample_normal(compute_step_count(subject), size, seed=3) + 0.3) * np.geomspace(1e-9, 100, size)
    # Half of the weights start at 0, where neither weight decay nor rounding masks a small update.
    initial_w = sample_normal(size) * (np.arange(size) % 2)
    trial = subject.create_trial(initial_w.reshape(_PARAMETER_SHAPE))
    weights = np.array([trial.copy_arrays()["w"], *(trial.run_steps([gradient])["w"] for gradient in gradients)])
    update_sizes = np.abs(np.diff(weights, axis=0))
    # The tolerance admits a constant that was rounded to float32.
    tolerances = 2e-4 * (update_sizes + 0.1 * np.median(update_sizes, axis=0)) + 1e-14 * np.abs(weights[1:])
    return Trajectory(gradients, weights, tolerances) if np.isfinite(weights).all() and update_sizes.any() else None


def _match_builtin_rules(
    subject: RuleUnderTest, trajectory: Trajectory, rules: list[type[optim.Optimizer]]
) -> RuleMatch | None:
    """Return the first of `rules` whose reference reproduces `trajectory`, with hyperparameters matched by name."""
    hyperparameters = subject.create_trial().get_hyperparameters()
    betas = _get_declared_betas(hyperparameters)
    if len(betas) == 2:
        hyperparameters["betas"] = betas
    for rule in rules:
        with suppress(ValueError, CheckFailure):
            parameter_names = get_signature(rule).parameters
            arguments = {name: value for name, value in hyperparameters.items() if name in parameter_names}
            if _reproduces_trajectory(RuleUnderTest.from_rule(rule, None, arguments), trajectory):
                return RuleMatch(rule.__name__)
    return None


def _reproduces_trajectory(candidate: RuleUnderTest, trajectory: Trajectory) -> bool:
    if candidate.reference is None:
        return False
    trial = candidate.create_trial(trajectory.weights[0].reshape(_PARAMETER_SHAPE))
    for step, gradient in enumerate(trajectory.gradients):
        trial.set_gradient(gradient)
        arrays = run_reference_step(candidate.reference, trial, FLOAT64)
        if not trajectory.matches_step(step, arrays["w"]):
            return False
        for name, array in trial.get_state().items():
            array[...] = arrays[name].reshape(array.shape)
        trial.w[...] = trajectory.weights[step + 1].reshape(_PARAMETER_SHAPE)
        trial.t += 1
    return True


def _match_families(subject: RuleUnderTest, trajectory: Trajectory) -> RuleMatch | None:
    """Return the rule family that reproduces `trajectory` with the fewest variants."""
    candidates = _collect_candidate_values(subject)
    declared_betas = _get_declared_betas(subject.create_trial().get_hyperparameters())
    grids = {family.name: _build_grid(family, candidates) for family in RULE_FAMILIES}
    for variant_count in range(_MAX_COMBINED_VARIANTS + 1):
        for family in RULE_FAMILIES:
            for flags in itertools.combinations(family.variants, variant_count):
                solution = _search_grid(family, flags, grids[family.name], candidates["decay"], trajectory)
                if solution is None:
                    continue
                # Lion with equal betas is Signum, unless the subject declares two betas.
                if family.name == "Lion" and solution["beta1"] == solution["beta2"] and len(declared_betas) != 2:
                    continue
                variants = [family.variants[flag] for flag in flags]
                variants += _iterate_hyperparameter_variants(family, solution, declared_betas)
                return _make_match(family.name, variants)
    return None


def _collect_candidate_values(subject: RuleUnderTest) -> dict[str, list[Any]]:
    """Return the values to try for each hyperparameter of a rule family."""
    constants = [float(value) for value in collect_numeric_constants(subject) if value > 0]
    hyperparameters = subject.create_trial().get_hyperparameters()
    lr = hyperparameters.get("lr")
    learning_rates = [lr] if lr else constants[:_MAX_CANDIDATES]
    non_lr_constants = [x for x in constants if x != lr or list(hyperparameters.values()).count(x) > 1]

    # A constant below 0.5 is more likely 1 − β than β.
    betas = [x if x >= 0.5 else 1 - x for x in non_lr_constants if 1e-4 <= x < 1]
    betas += [x for x in non_lr_constants if 0.1 <= x < 0.5]
    betas = list(dict.fromkeys([*betas[:_MAX_CANDIDATES], *_COMMON_BETAS]))

    # Each pair is (coupled, decoupled) weight decay. Both forms are tried with either sign.
    decay_values = [x for x in non_lr_constants if 1e-6 < x <= 0.5][:3]
    decay_pairs = [(0, 0), *(pair for x in decay_values for pair in ((x, 0), (0, x), (-x, 0), (0, -x)))]

    # If the rule declares an eps, a constant that is many orders of magnitude smaller is not an eps.
    min_eps = min(1e-20, hyperparameters.get("eps") or 0)
    eps_values = [x for x in constants if min_eps <= x <= 0.01][:_MAX_CANDIDATES]
    return {
        "lr": [*learning_rates, *(-x for x in learning_rates)],
        "decay": decay_pairs,
        "beta1": betas,
        "beta2": betas,
        "eps": list(dict.fromkeys([*eps_values, *_COMMON_EPS_VALUES])),
    }


def _build_grid(family: RuleFamily, candidates: dict[str, list[Any]]) -> dict[str, Array]:
    """Return the Cartesian product of the candidate values, as one column vector per hyperparameter."""
    names = ("lr", *family.hyperparameter_names)
    columns = np.meshgrid(*(candidates[name] for name in names), indexing="ij")
    return {name: column.reshape(-1, 1) for name, column in zip(names, columns, strict=True)}


def _search_grid(
    family: RuleFamily, flags: tuple[str, ...], grid: dict[str, Array], decay_pairs: Any, trajectory: Trajectory
) -> dict[str, float] | None:
    """Return the first row of `grid` that reproduces every step. A row is discarded at its first mismatch."""
    # Most rows fail step 1 on a few weights that start at 0. Only the remaining rows are combined with `decay_pairs`.
    zero_weights = slice(None, None, 6)
    state = SimpleNamespace(**dict.fromkeys(STATE_NAMES, 0.0))
    direction = family.compute_direction(
        trajectory.gradients[0, zero_weights], state, SimpleNamespace(**grid), 1, flags
    )
    errors = np.abs(trajectory.weights[1, zero_weights] + grid["lr"] * direction)
    row_indices = np.flatnonzero((errors <= trajectory.tolerances[0, zero_weights]).all(axis=1))
    if not row_indices.size:
        return None

    grid = {name: np.tile(column[row_indices], (len(decay_pairs), 1)) for name, column in grid.items()}
    grid["coupled_decay"], grid["decoupled_decay"] = np.repeat(decay_pairs, row_indices.size, axis=0).T[:, :, None]
    state = SimpleNamespace(**dict.fromkeys(STATE_NAMES, np.zeros((len(grid["lr"]), 1))))
    for step, (w, g) in enumerate(zip(trajectory.weights, trajectory.gradients, strict=False)):
        config = SimpleNamespace(**grid)
        direction = family.compute_direction(g + config.coupled_decay * w, state, config, step + 1, flags)
        next_w = w - config.lr * direction - abs(config.lr) * config.decoupled_decay * w
        is_match = trajectory.matches_step(step, next_w)
        if not is_match.any():
            return None
        state = SimpleNamespace(**{name: array[is_match] for name, array in vars(state).items()})
        grid = {name: column[is_match] for name, column in grid.items()}
    return {name: column.item(0) for name, column in grid.items()}


def _iterate_hyperparameter_variants(
    family: RuleFamily, solution: dict[str, float], declared_betas: tuple[float, ...]
) -> Iterator[Variant]:
    """Yield the variants that follow from the hyperparameter values in `solution`."""
    if solution["lr"] < 0:
        yield Variant("the sign of the step flipped")
    if min(solution["coupled_decay"], solution["decoupled_decay"]) < 0:
        yield Variant("the sign of the weight decay flipped")
    elif solution["decoupled_decay"] and family.name == "Adam":
        yield Variant("", is_mistake=False, rule_name="AdamW")
    elif solution["decoupled_decay"] and family.name != "Lion":
        yield Variant("decoupled weight decay", is_mistake=False)
    elif solution["coupled_decay"]:
        yield Variant("weight decay added to the gradient", is_mistake=False)
    if solution.get("eps") == 0:
        yield Variant("no eps in the divisor")
    betas = (solution.get("beta1"), solution.get("beta2"))
    if family.name in ("Adam", "Adamax", "Lion") and betas != declared_betas and set(betas) <= set(declared_betas):
        yield Variant("β₁ and β₂ swapped" if betas[0] != betas[1] else "one β used for both β₁ and β₂")


def _get_declared_betas(hyperparameters: dict[str, Any]) -> tuple[float, ...]:
    names = sorted(name for name in hyperparameters if re.fullmatch("b(eta)?_?[12s]", name))
    return tuple(beta for name in names for beta in np.ravel(hyperparameters[name]).tolist())


def _make_match(family_name: str, variants: list[Variant]) -> RuleMatch:
    rule_name, *other_rule_names = [variant.rule_name for variant in variants if variant.rule_name] or [family_name]
    descriptions = [variant.description for variant in variants if variant.description]
    descriptions += [f"the modification of {name}" for name in other_rule_names]
    display_name = f"{rule_name}, with {' and '.join(descriptions)}" if descriptions else rule_name
    return RuleMatch(display_name, any(variant.is_mistake for variant in variants))
