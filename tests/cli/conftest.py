"""The commands only forward their arguments, so one epoch of training is enough for their tests."""

import pytest

from support.prediction import ECONOMY, fit_economy


@pytest.fixture(scope="session")
def predictor():
    return fit_economy(epochs=1)


@pytest.fixture(scope="session")
def live(predictor):
    return predictor.extend(ECONOMY.new_triples)
