"""The spec of a task that learns to answer questions. It loads no torch."""

from xbackend.tasks.language.spec import LanguageSpec


class AnswersSpec(LanguageSpec):
    """A sample is one question with its answer, and only the answer counts in the loss."""

    name = "answers"
    data_reader = "xb_acme.task_data:AnswersReader"
    runtime = "xb_acme.task:AnswersTask"
    handled_keys = ("data.shuffle",)


SPEC = AnswersSpec()
