"""The data reader of the DPO task. It reads rows as the chat task does, and a sample is a pair of answers."""

from collections.abc import Mapping, Sequence

from xbackend.job.file import JobFile

from ..chat.conversation import Preference
from ..chat.reader import ChatReader
from ..chat.rows.cache import RowKind
from ..chat.rows.converter import RowConverter
from ..chat.rows.data import RowData
from ..chat.rows.sources import RowSource
from ..chat.template.chat_template import ChatTemplate, EncodedConversation, TemplateFailure


class _Preferences(RowKind[Preference]):
    noun = "preference pair"
    side_names = ("chosen", "rejected")

    def convert(self, converter: RowConverter, values: Mapping[str, object]) -> Preference | None:
        return converter.read_preference(values)

    def encode(
        self, template: ChatTemplate, examples: Sequence[Preference]
    ) -> list[list[EncodedConversation] | TemplateFailure]:
        pairs = template.encode_preferences(examples)
        return [pair if isinstance(pair, TemplateFailure) else [pair.chosen, pair.rejected] for pair in pairs]


class PreferenceReader(ChatReader):
    """Reads preference pairs. A sample has two documents, and an `index` by which its reference values are stored."""

    kind = _Preferences()

    def make_data(self, file: JobFile, sources: Sequence[RowSource]) -> RowData:
        return RowData(sources, numbers_samples=True)
