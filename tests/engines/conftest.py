"""Fixtures for the engines' tests."""

import functools

import pytest
import torch

from tests.reference import scattered, stock_model


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Return a function from a tiny model's name to a folder in which its stock library has saved it.

    The toy model has no such library, so it gets None, and starts from random weights.
    """

    @functools.cache
    def folder(model):
        if model == "toy":
            return None
        path = tmp_path_factory.mktemp(model)
        torch.manual_seed(0)
        scattered(stock_model(model)).save_pretrained(path)
        return path

    return folder
