"""The pretraining task in the workers. A language family's own batches and loss are next-token prediction already."""

from xbackend.data.tokenizer import BYTES
from xbackend.data.tokens import TokenData
from xbackend.runplan import Setup

from ..language.task import LanguageTask


class PretrainingTask(LanguageTask):
    """The language task, with the byte-level tokenizer as the fallback for text."""

    def tokenizer_location(self, setup: Setup) -> str | None:
        """Return the job's or the model's tokenizer. Failing that, return "bytes" for text, or None for token files."""
        location = super().tokenizer_location(setup)
        assert isinstance(setup.data, TokenData)
        if location is None and any(corpus.from_text for corpus in setup.data.training_corpora):
            return BYTES
        return location
