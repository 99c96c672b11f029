"""Balance a pole on a cart with double Q-learning, a replay buffer and a target network.

The model estimates the value of both actions, a push to the left or to the right, in each state.
The cart-pole environment is from Barto, Sutton and Anderson, 1983.
"""

import copy

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

ENVIRONMENT_COUNT = 8
BATCH_SIZE = 64
STEP_COUNT = 12_000
MAX_EPISODE_LENGTH = 500
EVALUATION_INTERVAL = 500
EVALUATION_EPISODE_COUNT = 50
DISCOUNT = 0.98
TARGET_UPDATE_RATE = 0.02
TIME_STEP = 0.02  # seconds
# A state is (position, velocity, angle, angular velocity), divided by these scales. The scales of position and angle
# are the termination thresholds, and the other two are typical magnitudes.
STATE_SCALES = np.array([2.4, 3, 0.21, 3])

mg.manual_seed(0)
model = nn.MLP([4, 64, 64, 2])
target_model = copy.deepcopy(model)
optimizer = optim.Adam(model.parameters(), lr=optim.schedules.cosine(0.002, total_steps=STEP_COUNT))


@mg.compile
def train_step(states, actions, next_states, is_terminal):
    """Update the model and the target network on one batch of transitions, and return the loss."""
    with mg.no_grad():
        next_actions = model(next_states).argmax(axis=1, keepdims=True)
        next_q_values = mg.take_along_axis(target_model(next_states), next_actions, axis=1)[:, 0]
        targets = mg.where(is_terminal, -1, DISCOUNT * next_q_values)  # the reward is −1 on termination, otherwise 0

    optimizer.zero_grad()
    q_values = mg.take_along_axis(model(states), actions[:, None], axis=1)
    loss = nn.huber_loss(q_values, targets)
    loss.backward()
    optimizer.step()

    # The target network is an exponential moving average of the model.
    with mg.no_grad():
        for target_parameter, parameter in zip(target_model.parameters(), model.parameters(), strict=True):
            target_parameter += TARGET_UPDATE_RATE * (parameter - target_parameter)
    return loss


@mg.compile
def select_greedy_actions(states):
    """Return the action with the highest Q-value in each state."""
    return model(states).argmax(axis=1)


def sample_initial_states(state_count, rng):
    """Return random states with the cart near the center and the pole near vertical."""
    return rng.uniform(-0.05, 0.05, (state_count, 4)) / STATE_SCALES


def step_environments(states, actions):
    """Return the states after `TIME_STEP`, and a mask of those whose position or angle exceeds its threshold."""
    _, velocity, angle, angular_velocity = (states * STATE_SCALES).T
    # The cart's mass is 1 kg. The pole's mass is 0.1 kg, and its length is 1 m.
    force = np.where(actions, 10, -10)
    force_per_mass = (force + 0.05 * angular_velocity**2 * np.sin(angle)) / 1.1
    effective_length = 2 / 3 - np.cos(angle) ** 2 / 22
    angular_acceleration = (9.8 * np.sin(angle) - force_per_mass * np.cos(angle)) / effective_length
    acceleration = force_per_mass - angular_acceleration * np.cos(angle) / 22

    derivatives = np.stack([velocity, acceleration, angular_velocity, angular_acceleration], axis=1)
    next_states = states + TIME_STEP * derivatives / STATE_SCALES
    is_terminal = (np.abs(next_states[:, [0, 2]]) > 1).any(axis=1)
    return next_states, is_terminal


def evaluate_policy(policy, rng):
    """Return the mean episode length of `policy`, a function from states to actions."""
    states = sample_initial_states(EVALUATION_EPISODE_COUNT, rng)
    is_running = np.ones(EVALUATION_EPISODE_COUNT, bool)
    mean_length = 0
    for _ in range(MAX_EPISODE_LENGTH):
        # Terminated episodes stay in the batch, so clipping keeps their states finite.
        states, is_terminal = step_environments(states.clip(-9, 9), policy(states))
        is_running &= ~is_terminal
        mean_length += is_running.mean()
    return mean_length


class ReplayBuffer:
    """Preallocated arrays of up to `capacity` transitions."""

    def __init__(self, capacity):
        self.states = np.empty((capacity, 4))
        self.actions = np.empty(capacity, int)
        self.next_states = np.empty((capacity, 4))
        self.is_terminal = np.empty(capacity, bool)
        self.size = 0

    def add_transitions(self, states, actions, next_states, is_terminal):
        """Append one transition for each environment."""
        indices = slice(self.size, self.size + len(states))
        self.states[indices] = states
        self.actions[indices] = actions
        self.next_states[indices] = next_states
        self.is_terminal[indices] = is_terminal
        self.size += len(states)

    def sample_batch(self, rng):
        """Return `BATCH_SIZE` random transitions, as the arguments of `train_step`."""
        indices = rng.integers(self.size, size=BATCH_SIZE)
        return self.states[indices], self.actions[indices], self.next_states[indices], self.is_terminal[indices]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    replay_buffer = ReplayBuffer(STEP_COUNT * ENVIRONMENT_COUNT)
    scores = []
    states = sample_initial_states(ENVIRONMENT_COUNT, rng)
    for step in range(STEP_COUNT):
        # Epsilon-greedy exploration: the probability of a random action decays from 1 to 0.1.
        epsilon = max(0.1, 1 - step / 2000)
        is_exploring = rng.random(ENVIRONMENT_COUNT) < epsilon
        random_actions = rng.integers(2, size=ENVIRONMENT_COUNT)
        actions = np.where(is_exploring, random_actions, select_greedy_actions(states).data)

        next_states, is_terminal = step_environments(states, actions)
        replay_buffer.add_transitions(states, actions, next_states, is_terminal)
        states = np.where(is_terminal[:, None], sample_initial_states(ENVIRONMENT_COUNT, rng), next_states)

        train_step(*replay_buffer.sample_batch(rng))
        if (step + 1) % EVALUATION_INTERVAL == 0:
            scores.append(evaluate_policy(lambda states: select_greedy_actions(states).data, rng))
            if scores[-1] == max(scores):  # the score can drop again, so save the best checkpoint
                best_weights = model.state_dict()

    model.load_state_dict(best_weights)
    model_score = evaluate_policy(lambda states: select_greedy_actions(states).data, rng)
    random_score = evaluate_policy(lambda states: rng.integers(2, size=len(states)), rng)
    print(f"Mean episode length, of {MAX_EPISODE_LENGTH}: random policy {random_score:.0f}, model {model_score:.0f}")

    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    evaluation_steps = range(EVALUATION_INTERVAL, STEP_COUNT + 1, EVALUATION_INTERVAL)
    axes.plot(evaluation_steps, scores, marker=".", label="greedy policy")
    axes.axhline(random_score, color="gray", linestyle="--", label="random policy")
    axes.set(xlabel="training step", ylabel=f"mean episode length, of {MAX_EPISODE_LENGTH}", title="Cart-pole")
    axes.legend(loc="center right")
    figure.savefig("q_learning.png")
