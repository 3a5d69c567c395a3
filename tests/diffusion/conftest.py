"""The fixture that gives the diffusion tests their models."""

import functools

import pytest

from tests.diffusion.pipelines import stock_pipeline


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """Return a function that gives the folder of a tiny stock pipeline, by its name in TRANSFORMERS."""

    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        stock_pipeline(name).save_pretrained(folder)
        return folder

    return folder_of
