"""Which tests belong to the quick tier. All others are marked `slow`.

A test is slow if it says so, as those do that start another Python, or if it lies in one of
`SLOW_FOLDERS`. Of any other test the quick tier runs `QUICK_CASES` cases, always the same ones.
"""

import collections
import zlib

import pytest

SLOW_FOLDERS = ("codegen", "e2e")
QUICK_CASES = 4


def mark_slow(items):
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    for (path, _), of_one_test in cases.items():
        # Ordered by a hash, since neighbouring cases differ only in their last parameter.
        of_one_test.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in of_one_test[0 if path.parent.name in SLOW_FOLDERS else QUICK_CASES :]:
            item.add_marker(pytest.mark.slow)


def choose(config):
    """Leave the slow tests out, unless the command line says which tests to run."""
    option = config.option
    names_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    if not (option.all or option.markexpr or option.keyword or names_paths):
        option.markexpr = "not slow"
