"""The spec of the chat task, which the entry point `chat` refers to. It does not import torch."""

from xbackend.spec.family import FamilySpec

from ..language.spec import LanguageSpec


class ChatSpec(LanguageSpec):
    """Each sample is a conversation, and the labels are the assistant's turns."""

    name = "chat"
    data_reader = "xbackend.tasks.chat.reader:ChatReader"
    runtime = "xbackend.tasks.chat.task:ChatTask"
    sample_options = (*LanguageSpec.sample_options, "system")

    def can_train(self, family: FamilySpec) -> bool:
        return super().can_train(family) and family.separates_documents


SPEC = ChatSpec()
