"""A random test may skip a case that has no plan, but must not pass because the planner refuses most of them."""

import functools
from collections import Counter


class Tally:
    def __init__(self):
        self._counts = Counter()

    def planned(self):
        self._counts["planned"] += 1

    def refused(self):
        self._counts["refused"] += 1

    def at_least(self, share):
        """Goes above `@given`, and fails the test unless this share of its cases planned."""

        def decorate(test):
            @functools.wraps(test)
            def counted(*arguments, **fixtures):
                self._counts.clear()
                test(*arguments, **fixtures)
                planned, total = self._counts["planned"], self._counts.total()
                assert planned and planned >= share * total, f"only {planned} of {total} cases planned"

            return counted

        return decorate


def first_planned(draw, seed, *arguments, tries=12):
    """What `draw` gives for this seed, or for the first of a few that follow from it and have a plan."""
    for attempt in range(tries):
        if planned := draw(seed + attempt * 1_000_000, *arguments):
            return planned
    raise AssertionError(f"none of {tries} cases from seed {seed} planned")
