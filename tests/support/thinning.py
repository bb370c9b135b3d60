"""`pytest --thin SEED` leaves out most of a large product of parameters. Each value of each parameter still runs."""

import random
from collections import defaultdict

import pytest

SMALL = 8  # cases of a test, which all run


def pytest_addoption(parser):
    parser.addoption("--thin", metavar="SEED", help="of a large product of parameters, run each value at least once")


def covering(cases, seed):
    """Of tuples of values, few that hold each value in each place."""
    left, chosen = random.Random(seed).sample(cases, len(cases)), []
    wanted = {pair for case in cases for pair in enumerate(case)}
    while wanted:
        chosen.append(max(left, key=lambda case: len(wanted.intersection(enumerate(case)))))
        wanted.difference_update(enumerate(chosen[-1]))
    return chosen


@pytest.hookimpl(trylast=True)  # after -k
def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--thin")) is None:
        return
    tests = defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec") and "cuda" not in item.callspec.id:  # one that is skipped must stand for no other
            tests[item.nodeid.partition("[")[0]][tuple(item.callspec._idlist)] = item
    dropped = set()
    for name, cases in tests.items():
        if len(cases) > SMALL:
            dropped |= set(cases.values()) - {cases[case] for case in covering(list(cases), seed + name)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
