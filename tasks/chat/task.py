"""The chat task at run time: checkpoints and exports that carry the chat template, and talking to the model."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from xbackend.backend import Backend
from xbackend.checkpoint.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG
from xbackend.checkpoint.tokenizer_files import (
    ensure_tokenizer_loads_as,
    read_json_if_present,
    write_json,
)
from xbackend.checkpoint.weights import TrainedModel
from xbackend.errors import InputError
from xbackend.family import TextFamily
from xbackend.job.file import JobFile
from xbackend.messages import collected_notes
from xbackend.rundir.manifest import ASSETS
from xbackend.runplan import Setup
from xbackend.task import ChatSession, SampleRequest

from ..language import special_tokens
from ..language.assets import open_checkpoint_assets
from ..language.source_assets import read_generation_config
from ..language.task import LanguageTask, read_decoding
from .session import TemplateSession
from .template.chat_template import ChatTemplate, open_chat_template

#: An answer ends by itself, so the limit only stops one that runs on.
_DEFAULT_MAX_TOKENS = 1024
#: The files in which a tokenizer's folder may keep chat templates, beside tokenizer_config.json.
_TEMPLATE_FILES = ("chat_template*", "additional_chat_templates/*.jinja")


class ChatTask(LanguageTask):
    """The language task for a model that is trained and used through a chat template."""

    def checkpoint_assets(self, setup: Setup) -> dict[str, bytes]:
        """Return the language model's assets, with the job's chat template and its end-of-turn tokens."""
        # The job's paths are absolute by now, and the user has seen the notes while the data was prepared.
        with collected_notes():
            template = open_chat_template(JobFile(job=setup.job, name="", root=Path("/")), self.model)

        with tempfile.TemporaryDirectory() as temporary:
            root = Path(temporary)
            for name, content in super().checkpoint_assets(setup).items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(content)

            folder = root / ASSETS
            if setup.job.data.chat_template:
                _replace_template(folder, template)
            ensure_tokenizer_loads_as(folder, template.tokenizer)
            self._add_end_of_turn_ids(folder, template)

            files = sorted(path for path in folder.rglob("*") if path.is_file())
            return {str(path.relative_to(root)): path.read_bytes() for path in files}

    def sample(self, request: SampleRequest, load_model: Callable[[], TrainedModel], backend: Backend) -> str:
        """Return the answer to the prompt, which is the user's message."""
        return self.open_chat(request, load_model, backend).answer(request.prompt)

    def open_chat(
        self, request: SampleRequest, load_model: Callable[[], TrainedModel], backend: Backend
    ) -> ChatSession:
        trained = load_model()
        family = trained.family.base
        assert isinstance(family, TextFamily)

        with open_checkpoint_assets(request.checkpoint, self.model.location) as assets:
            if assets.tokenizer is None:
                raise InputError(f"the tokenizer in {request.checkpoint.folder} cannot be loaded. Copy it again.")
            template = ChatTemplate(assets.tokenizer)
            weights = {name: trained.read(name) for name in trained.model_names}
            generator = family.load_generator(weights, assets.folder, backend.device)

        backend.seed(request.seed or 0)
        decoding = read_decoding(request, default_max_tokens=_DEFAULT_MAX_TOKENS)
        return TemplateSession(template, generator, decoding, system=request.options.get("system"))

    def _add_end_of_turn_ids(self, folder: Path, template: ChatTemplate) -> None:
        """Make the generation config in `folder` stop at the end of a turn, as well as where it stopped before."""
        generation = read_generation_config(folder)
        if generation is None:
            defaults = special_tokens.derive_generation_config(self.model.config)
            generation = special_tokens.sync_bos_and_pad_token_ids(defaults, template.tokenizer)
        synced = special_tokens.sync_eos_token_ids(generation, template.tokenizer, list(template.end_of_turn_ids))
        write_json(folder / GENERATION_CONFIG, synced)


def _replace_template(folder: Path, template: ChatTemplate) -> None:
    """Put the job's template in place of every template that the tokenizer's files in `folder` have."""
    for pattern in _TEMPLATE_FILES:
        for path in folder.glob(pattern):
            path.unlink()

    settings = read_json_if_present(folder / TOKENIZER_CONFIG)
    if settings.pop("chat_template", None) is not None:
        write_json(folder / TOKENIZER_CONFIG, settings)
    template.tokenizer.save_chat_templates(folder, {}, filename_prefix=None, save_jinja_files=True)
