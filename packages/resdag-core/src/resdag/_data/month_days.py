"""Rules that select one day of each month, such as the 15th or the last Friday."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from resdag._data.clocks import Integers, convert_days_to_months, convert_months_to_days

_ALL_DAYS, _BUSINESS_DAYS = "1111111", "1111100"
_MAX_RULE_COUNT = 4
_MAX_SEARCHED_DAYS = 400


class MonthDay(NamedTuple):
    """The `occurrence`-th day in `weekmask` from `day` of the month on, or backwards if negative."""

    day: int  # limited to the length of the month
    weekmask: str = _ALL_DAYS
    occurrence: int = 1

    def compute_days(self, first_days: Integers, lengths: Integers) -> Integers:
        """Return the selected day of the months with these first days and lengths."""
        days = first_days + np.minimum(self.day, lengths) - 1
        if self.weekmask == _ALL_DAYS and self.occurrence == 1:
            return days
        dates, weekmask = days.view("M8[D]"), self.weekmask
        if self.occurrence > 0:
            return np.busday_offset(dates, self.occurrence - 1, "forward", weekmask).view(np.int64)
        return np.busday_offset(dates, self.occurrence + 1, "backward", weekmask).view(np.int64)


# The description length of each rule in bits: the more common a rule, the shorter.
RULE_BITS = {
    **{MonthDay(day): {1: 0, 15: 2, 31: 0}.get(day, 4) for day in range(1, 32)},
    **{MonthDay(day, _BUSINESS_DAYS, sign): 8 for day in range(1, 32) for sign in (1, -1)},
    **{MonthDay(1, _BUSINESS_DAYS, n): 3 if n == 1 else 9 for n in range(1, 11)},
    **{MonthDay(31, _BUSINESS_DAYS, -n): 3 if n == 1 else 9 for n in range(1, 4)},
    **{MonthDay(31, _ALL_DAYS, -n): 9 for n in (2, 3)},
    **{
        MonthDay(31 if n < 0 else 1, f"{1 << weekday:07b}", n): 7
        for weekday in range(7)
        for n in (1, 2, 3, 4, -1)
    },
}
_RULES = sorted(RULE_BITS, key=RULE_BITS.__getitem__)


def tabulate_days(rules: Sequence[MonthDay], months: Integers) -> Integers:
    """Return the `(months, rules)` days that the rules select."""
    first_days = convert_months_to_days(months)
    lengths = convert_months_to_days(months + 1) - first_days
    return np.stack([rule.compute_days(first_days, lengths) for rule in rules], 1)


def convert_days_to_indices(rules: Sequence[MonthDay], days: Integers) -> Integers:
    """Return `month * len(rules) + rule index` of the last selected day up to each of `days`."""
    first, last = convert_days_to_months(np.array([days.min(), days.max()]))
    table = tabulate_days(rules, np.arange(first - 2, last + 2)).ravel()
    indices: Integers = np.searchsorted(table, days, "right") - 1 + (first - 2) * len(rules)
    return indices


def convert_indices_to_days(rules: Sequence[MonthDay], indices: Integers) -> Integers:
    """Invert `convert_days_to_indices`."""
    first, last = indices.min() // len(rules), indices.max() // len(rules)
    table = tabulate_days(rules, np.arange(first, last + 1)).ravel()
    days: Integers = table[indices - first * len(rules)]
    return days


def iterate_rule_sets(days: Integers) -> Iterator[tuple[MonthDay, ...]]:
    """Yield sets of rules that select many of the sorted `days`, by greedy set cover."""
    days = days[-_MAX_SEARCHED_DAYS:]
    months = np.unique(convert_days_to_months(days) + np.array([[-1], [0], [1]]))
    table = tabulate_days(_RULES, months)
    is_uncovered = np.isin(table, days)
    selected: list[int] = []
    while len(selected) < _MAX_RULE_COUNT and is_uncovered.any():
        hit_counts = is_uncovered.sum(0)
        best_rules = np.flatnonzero(hit_counts == hit_counts.max())[:3].tolist()
        for rule in best_rules:
            ordered = sorted([*selected, rule], key=lambda index: table[0, index])
            if (np.diff(table[:, ordered].ravel()) > 0).all():
                yield tuple(_RULES[index] for index in ordered)
        selected.append(best_rules[0])
        is_uncovered &= ~np.isin(table, table[:, best_rules[0]])
