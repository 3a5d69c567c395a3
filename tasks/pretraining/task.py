"""The pretraining task in the workers. A language family's own batches and loss are next-token prediction already."""

from xbackend.data.tokens import TokenData
from xbackend.runplan import Setup

from ..language.task import LanguageTask


class PretrainingTask(LanguageTask):
    """The language task, whose data may be token files."""

    def tokenizer_location(self, setup: Setup) -> str | None:
        """Return the run's tokenizer. Token files have none, unless the job or the model names one."""
        assert isinstance(setup.data, TokenData)
        if any(corpus.from_text for corpus in setup.data.training_corpora):
            return super().tokenizer_location(setup)
        return setup.job.data.tokenizer or self.model.tokenizer_location
