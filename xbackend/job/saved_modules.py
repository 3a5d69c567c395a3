"""Find the modules that a PEFT adapter holds in full beside its LoRA matrices, which PEFT calls `modules_to_save`."""

from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.files.documents import DocumentTable
from xbackend.job.stored import StoredTensor, have_same_values

#: The names that transformers' language models give their head's weight, and the ends of their embedding's.
_HEAD_WEIGHT = "lm_head.weight"
_EMBEDDING_SUFFIXES = (".embed_tokens.weight", ".wte.weight", ".word_embeddings.weight")
#: For a resized model, PEFT also writes the insides of its wrapper around a saved module. It never reads them back.
_WRAPPER_PARTS = (".original_module.", ".modules_to_save.")


@dataclass(frozen=True)
class SavedModules:
    """What an adapter holds beside its LoRA matrices. The default is an adapter that holds nothing else."""

    #: The tensors that take the place of the base model's, by their names in that model.
    tensors: tuple[str, ...] = ()
    #: Further tensors in the file, which PEFT ignores.
    ignored_tensors: tuple[str, ...] = ()
    #: The rows of the saved embedding or head, or None if the adapter has neither.
    vocabulary: int | None = None
    #: Whether PEFT keeps the embedding and the head apart, even on a base model that ties them.
    unties_head: bool = False

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of the modules that own `tensors`."""
        return tuple(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors))


def find_saved_modules(config: DocumentTable, tensors: Mapping[str, StoredTensor]) -> SavedModules:
    """Return the saved modules of an adapter, given its PEFT `config` and its tensors by their names in the model."""
    module_names = config.get("modules_to_save")
    if not isinstance(module_names, list):
        return SavedModules()

    asks_for_tying = bool(config.get("ensure_weight_tying"))
    if asks_for_tying:
        # PEFT takes a tied head off the list, and still saves it.
        module_names = [*module_names, "lm_head"]

    saved = {}
    ignored = []
    for name, tensor in tensors.items():
        if ".lora_" in name or not any(f".{module}." in f".{name}" for module in module_names):
            continue
        if any(part in name for part in _WRAPPER_PARTS):
            ignored.append(name)
        else:
            saved[name] = tensor

    vocabulary_tensors = [
        tensor for name, tensor in saved.items() if name == _HEAD_WEIGHT or name.endswith(_EMBEDDING_SUFFIXES)
    ]
    if not vocabulary_tensors or not vocabulary_tensors[0].shape:
        return SavedModules(tensors=tuple(saved), ignored_tensors=tuple(ignored))

    stays_tied = asks_for_tying and len(vocabulary_tensors) == 2 and have_same_values(*vocabulary_tensors)
    return SavedModules(
        tensors=tuple(saved),
        ignored_tensors=tuple(ignored),
        vocabulary=vocabulary_tensors[0].shape[0],
        unties_head=not stays_tied,
    )
