"""Sums of products of a value x, its statistics, a norm's divisor and constant vectors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

_MOST_TERMS = 4
_CANCELLED = 1e-9


class NotANorm(Exception):
    """No norm has such a step."""


@dataclass(frozen=True)
class Monomial:
    """The powers of x, of its mean, of its mean square and of the divisor. `vectors` are keys of constants."""

    x: int = 0
    mean: int = 0
    squares: int = 0
    divisor: int = 0
    vectors: tuple[bytes, ...] = ()

    def __mul__(self, other: "Monomial") -> "Monomial":
        powers = self.x + other.x, self.mean + other.mean, self.squares + other.squares, self.divisor + other.divisor
        return Monomial(*powers, tuple(sorted(self.vectors + other.vectors)))


ONE, X, MEAN, SQUARES = Monomial(), Monomial(x=1), Monomial(mean=1), Monomial(squares=1)


@dataclass(frozen=True)
class Polynomial:
    """`terms` has the coefficient of each monomial."""

    terms: Mapping[Monomial, float]

    @classmethod
    def of(cls, *pairs: tuple[Monomial, float]) -> "Polynomial":
        sums: dict[Monomial, float] = defaultdict(float)
        for term, factor in pairs:
            sums[term] += factor
        largest = max((abs(factor) for _, factor in pairs), default=0)
        terms = {term: factor for term, factor in sums.items() if abs(factor) > _CANCELLED * largest}
        if len(terms) > _MOST_TERMS:
            raise NotANorm
        return cls(terms)

    @property
    def is_a_statistic(self) -> bool:
        """Whether it is made of the mean square, and perhaps the mean."""
        return SQUARES in self.terms and not any(term.x or term.divisor or term.vectors for term in self.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of(*self.terms.items(), *other.terms.items())

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        theirs = other.terms if isinstance(other, Polynomial) else {ONE: other}
        return Polynomial.of(*((a * b, p * q) for a, p in self.terms.items() for b, q in theirs.items()))

    def inverse(self) -> "Polynomial":
        term, factor = next(iter(self.terms.items()), (X, 0.0))
        if len(self.terms) != 1 or replace(term, divisor=0) != ONE or not factor:
            raise NotANorm
        return Polynomial({Monomial(divisor=-term.divisor): 1 / factor})

    def mean(self) -> "Polynomial":
        if any(term.vectors or term.divisor or term.x > 2 for term in self.terms):
            raise NotANorm
        means = (ONE, MEAN, SQUARES)
        return Polynomial.of(*((replace(term, x=0) * means[term.x], factor) for term, factor in self.terms.items()))
