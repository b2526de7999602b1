"""The job of ``dre-jax compare``: run what a study lacks, and tabulate it."""
