"""The keys that are stored in an Optuna study.

A resumed study reads and compares them, so changing a value invalidates every existing study.
"""

# User attribute of the study: the fingerprint of the tuning problem.
PROBLEM = "problem"

# Other user attributes of the study.
SIGNATURES = "signatures"  # of the loss and the targets, in a study that has a storage
EXHAUSTED_SPACE = "exhausted space"  # the distributions that a `BruteForceSampler` has completed

# Fields of the fingerprint.
BUILD = "build"
LOSS = "loss"
TARGETS = "targets"
FIXED_VALUES = "fixed values"
PARAMETER_NAMES = "parameters"
SEEDS = "seeds"
DATA = "data"
VALIDATION_STARTS = "validation"
ORIGIN_COUNT = "origins"
HORIZON = "horizon"
WASHOUT = "washout"
FIXED_ALPHA = "fixed alpha"  # absent if alpha is swept

# User attributes of a trial.
BEST_ALPHA = "alpha"
BEST_SEED = "seed"
FIT_ERROR = "error"
MODEL_SIGNATURE = "model signature"  # of the first seed's model, in a study that has a storage
