import functools

import pytest
import torch

from tests.reference import scattered, stock_model


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The folder that stock transformers saved for a tiny model. The toy family starts from random pieces."""

    @functools.cache
    def folder(model):
        if model == "toy":
            return None
        path = tmp_path_factory.mktemp(model)
        torch.manual_seed(0)
        scattered(stock_model(model)).save_pretrained(path)
        return path

    return folder
