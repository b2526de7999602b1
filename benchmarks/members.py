"""How the training step grows with the number of members, and what a second start saves.

python -m benchmarks.members
"""

import argparse
import statistics
import tempfile

from benchmarks.contenders import Contender
from dre_jax import terminal


def measure(model, members, cache):
    lams = tuple(10.0 + member for member in range(members))
    # The summed density may not pass 1, so 30 members can keep 3% each.
    settings = {"method.lams": lams, "method.density": 0.03 * members}
    own = Contender(True, model, 64, settings, cache)
    step = statistics.median(own.step_seconds() for _ in range(3))
    working = own.working_bytes()
    return (
        f"{step:.3g} s",
        f"{step / members:.3g} s",
        f"{own.compile_seconds(step):.1f} s",
        f"{working / 1e9:.2f} GB",
        f"{own.finish() / 1e9:.1f} GB",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="resnet18")
    model, rows = parser.parse_args().model, []
    for members in (3, 10, 30):
        with tempfile.TemporaryDirectory() as cache:
            rows.append((str(members), *measure(model, members, cache)))
            if members == 3:
                rows.append(("3, second start", *measure(model, members, cache)))
    header = ("Members", "Step", "A member", "Compile", "Activations", "Peak memory")
    terminal.show_table(header, rows)


if __name__ == "__main__":
    main()
