"""Quantisation-aware training."""

import logging

import pytest

from uqbench.training import quantise


@pytest.mark.parametrize("level", [logging.NOTSET, logging.INFO, logging.CRITICAL])
def test_restores_the_disabled_logging_level(level, request):
    initial_level = logging.root.manager.disable
    request.addfinalizer(lambda: logging.disable(initial_level))
    logging.disable(level)
    with quantise._import_pt2e():
        assert logging.root.manager.disable == max(level, logging.WARNING)
    assert logging.root.manager.disable == level
