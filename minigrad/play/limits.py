"""Resource limits that keep the playground responsive."""

MAX_HIDDEN_LAYERS = 6
MAX_LAYER_WIDTH = 256
MAX_WEIGHT_COUNT = 100_000
MAX_BATCH_SIZE = 2000
MAX_SYNTHETIC_POINTS = 2000
# These hyperparameters multiply the duration of one optimizer step, which cannot be interrupted.
MAX_HYPERPARAMETER_VALUES = {"max_iter": 100, "max_eval": 125, "history_size": 200, "ns_steps": 20}

MAX_FILE_BYTES = 10**7
MAX_DECOMPRESSED_BYTES = 5 * 10**7
MAX_CELL_COUNT = 10**6
MAX_INPUT_COUNT = 1000
MAX_ENCODED_VALUES = 2 * 10**7  # rows × inputs
MAX_CLASS_COUNT = 30

MAX_CONNECTED_SESSIONS = 8
