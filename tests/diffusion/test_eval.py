"""`xb eval` gives a diffusion run's logged validation losses."""

import pytest

from tests.checkpoint.runs import train
from tests.cli.test_eval import evaluate, logged_validation_metrics
from tests.diffusion.pipelines import write_media_job
from tests.jobs import LORA


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "tables"), [("cogvideox", {}), ("flux", {"lora": LORA})])
def test_another_layout_gives_the_logged_loss(xb, pipelines, name, tables):
    write_media_job(name, pipelines, eval={"path": "media", "noise_levels": [0.2, 0.8]}, **tables)
    train(xb)

    assert evaluate(xb, devices=2) == pytest.approx(logged_validation_metrics(), rel=1e-5)
