"""What a section measures with, and where it puts its figures."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Figure:
    """One line of the table. It has no samples if it was skipped, and `detail` says why."""

    name: str
    samples: list[float]
    unit: str = "×"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def verdict(self) -> str:
        if not self.samples:
            return "skipped"
        if self.at_least is None and self.at_most is None:
            return ""
        high_enough = self.at_least is None or self.median >= self.at_least
        low_enough = self.at_most is None or self.median <= self.at_most
        return "met" if high_enough and low_enough else "MISSED"

    def cells(self) -> list[str]:
        def shown(value: float) -> str:
            number = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
            return number + (self.unit if self.unit in ("", "×", "%") else f" {self.unit}")

        bounds = {"≥": self.at_least, "≤": self.at_most}
        target = ", ".join(f"{sign} {shown(at)}" for sign, at in bounds.items() if at is not None)
        median = shown(self.median) if self.samples else ""
        several = len(self.samples) > 1
        spread = f"{shown(min(self.samples))} to {shown(max(self.samples))}" if several else ""
        return [self.name, median, spread, target, self.verdict, self.detail]


@dataclass
class Report:
    """One section's results. With `quick`, a section shrinks its work to ten seconds or so."""

    quick: bool
    figures: list[Figure] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)  # anything else for the JSON file

    def add(
        self,
        name: str,
        samples: float | Sequence[float],
        unit: str = "×",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        detail: str = "",
    ) -> None:
        """One value, or one for each round. The target is held against their median."""
        values = samples if isinstance(samples, Sequence) else [samples]
        figure = Figure(name, [float(value) for value in values], unit, at_least, at_most, detail)
        self.figures.append(figure)
        print("  " + "  ".join(filter(None, figure.cells())), file=sys.stderr, flush=True)

    def ratio(
        self,
        name: str,
        above: Sequence[float],
        below: Sequence[float],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Seconds over seconds, round by round."""
        ratios = [a / b for a, b in zip(above, below, strict=True)]
        detail = " ÷ ".join(duration(statistics.median(times)) for times in (above, below))
        self.add(name, ratios, at_least=at_least, at_most=at_most, detail=detail)

    def skip(self, name: str, why: str) -> None:
        self.add(name, [], detail=why)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def alternate(
    contenders: Mapping[str, Callable[[int], float]], rounds: int
) -> dict[str, list[float]]:
    """Calls each with each round's number, in an order that flips every round, and gives what they
    measured. Round 0 is a warm-up, and is left out."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name](number))
    return {name: values[1:] for name, values in results.items()}
