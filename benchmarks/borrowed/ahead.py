"""Compile a run's step into the cache, for each number of members at once that it will time.

python -m benchmarks.borrowed.ahead PRESET [--config.FIELD=VALUE ...]
"""

import sys

from dre_jax.cli.tuning import tune_for_training


def main():
    tune_for_training()
    from dre_jax.config.fields import given_fields
    from dre_jax.runs.planning.plan import make_plan
    from dre_jax.runs.planning.resolve import requested_config

    preset, *flags = sys.argv[1:]
    fields = dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)
    trainer = make_plan(requested_config(given_fields(preset) | fields)).trainer
    state = trainer.initial_state()
    for size in trainer.chunk_sizes:
        trainer.trial(state, size)


if __name__ == "__main__":
    main()
