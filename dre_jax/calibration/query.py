"""What a user asks of a model's answers. A model may store one such query, as its rule."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dre_jax.errors import UserError, unknown_name

# By class, by (true class, answer), or as the flags write them: "cracked=20,good:cracked=2".
Numbers: TypeAlias = Mapping[Any, float] | str


class Catch(NamedTuple):
    label: int
    share: float
    guarantee: float | None = None


class Cost(NamedTuple):
    truth: int
    answer: int | None  # None is any wrong one.
    cost: float


class Query(NamedTuple):
    """`Ensemble.predict` describes the fields."""

    risk: float | None = None
    coverage: float | None = None
    guarantee: float | None = None  # Of the risk.
    set_kind: str | None = None
    catch: Sequence[Catch] = ()
    costs: Sequence[Cost] = ()

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        risk: float | None = None,
        coverage: float | None = None,
        guarantee: float | None = None,
        set_kind: str | None = None,
        catch: Numbers | None = None,
        costs: Numbers | None = None,
    ) -> "Query":
        if guarantee is not None and not (catch or (risk is not None and coverage is None)):
            raise UserError("A guarantee is for a risk or a catch. Give one, and no coverage.")
        if guarantee is not None and not 0 < guarantee < 1:
            raise UserError(f"A guarantee lies between 0 and 1, 0.9 for 90%; got {guarantee}.")
        caught = [_catch(classes, *pair, guarantee) for pair in named_numbers(catch).items()]
        priced = [_cost(classes, *pair) for pair in named_numbers(costs).items()]
        return cls(risk, coverage, None if risk is None else guarantee, set_kind, caught, priced)

    @property
    def asks_unsure(self) -> bool:
        return self.risk is not None or self.coverage is not None

    @property
    def is_empty(self) -> bool:
        return not (self.asks_unsure or self.catch or self.costs)

    def over(self, rule: "Query") -> "Query":
        """With each part of a stored rule that this query leaves open."""
        unsure = self if self.asks_unsure else rule
        return Query(*unsure[:3], self.set_kind, self.catch or rule.catch, self.costs or rule.costs)


def named_numbers(given: Numbers | None) -> Mapping[Any, float]:
    """Of ``cat=0.9,dog=10%``. A name may hold commas, and the last equals sign counts."""
    if not isinstance(given, str):
        if given is not None and not isinstance(given, Mapping):
            raise UserError(f"Give a number for each class, as in {{'cat': 0.9}}; got {given!r}.")
        return given or {}
    found = {}
    name = ""
    for part in given.split(","):
        start, equals, number = part.rpartition("=")
        if not equals:
            name += f"{part},"
            continue
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            raise UserError(f"In {given!r}, {number!r} is not a number.") from None
        found[(name + start).strip()] = value
        name = ""
    if name:
        raise UserError(f"Write {given!r} as CLASS=NUMBER,CLASS=NUMBER.")
    return found


def _label(classes: Sequence[str], name: object) -> int:
    if str(name) not in classes:
        raise unknown_name("class", str(name), classes)
    return classes.index(str(name))


def _catch(classes: Sequence[str], name: object, share: float, guarantee: float | None) -> Catch:
    if not (isinstance(share, numbers.Real) and 0 < share < 1):
        raise UserError(f"The share to catch lies between 0 and 1, 0.95 for 95%; got {share}.")
    return Catch(_label(classes, name), float(share), guarantee)


def _cost(classes: Sequence[str], mistake: Any, cost: float) -> Cost:
    if not (isinstance(cost, numbers.Real) and 0 <= cost < 1e12):
        raise UserError(f"A cost is a number, 0 or more; got {cost}.")
    if isinstance(mistake, str) and mistake not in classes and ":" in mistake:
        cuts = [(mistake[:at], mistake[at + 1 :]) for at, c in enumerate(mistake) if c == ":"]
        mistake = max(cuts, key=lambda names: sum(name in classes for name in names))
    if not isinstance(mistake, tuple):
        return Cost(_label(classes, mistake), None, float(cost))
    if len(mistake) != 2 or str(mistake[0]) == str(mistake[1]):
        raise UserError(f"A mistake is a true class and another answer; got {mistake}.")
    return Cost(_label(classes, mistake[0]), _label(classes, mistake[1]), float(cost))


def expected_costs(probs: Any, costs: Sequence[Cost]) -> Any:
    """Of each answer, shape (examples, classes). A mistake that is not listed costs 1."""
    classes = probs.shape[1]
    of_miss = np.ones(classes)
    for truth, answer, cost in costs:
        if answer is None:
            of_miss[truth] = cost
    weighed = probs * of_miss[None]
    expected = weighed.sum(axis=1, keepdims=True) - weighed
    for truth, answer, cost in costs:
        if answer is not None:
            extra = (cost - of_miss[truth]) * np.eye(1, classes, answer)
            expected = expected + probs[:, truth : truth + 1] * extra
    return expected
