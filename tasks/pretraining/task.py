"""The pretraining task in the workers. A language family's own batches and loss are next-token prediction already."""

from xbackend.data.tokenizer import BYTES
from xbackend.data.tokens import TokenData
from xbackend.runplan import Setup

from ..language.task import LanguageTask


class PretrainingTask(LanguageTask):
    def tokenizer_location(self, setup: Setup) -> str | None:
        """Text is tokenized as bytes where neither the job nor the model has a tokenizer. Token files need none."""
        location = super().tokenizer_location(setup)
        assert isinstance(setup.data, TokenData)
        if location is None and any(corpus.from_text for corpus in setup.data.corpora):
            return BYTES
        return location
