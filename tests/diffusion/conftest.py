import functools

import pytest

from tests.diffusion.pipelines import stock_pipeline


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """The folder of a tiny stock pipeline, by its transformer's name."""

    @functools.cache
    def folder(name):
        stock_pipeline(name).save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder
