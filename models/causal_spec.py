"""The base class that validates and merges the configs of transformers' language models, without importing torch.

Throughout this module, `base` is the config of the job's `model.source`, such as a pretrained model's config.json, and
`overrides` is the job's `model.config` table.
"""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.job.nf4_source import drop_quantization_settings
from xbackend.job.stored import StoredTensor, have_same_values
from xbackend.spec.family import Config, ConfigChange, FamilySpec, drop_paths_with_credentials

from .causal_overrides import require_valid_overrides
from .config_values import require_count
from .rope_config import ROPE_KEYS, apply_rope_overrides, find_ignored_rope_theta, resolve_rope_parameters

#: Keys that do not affect what a trained model computes.
INCIDENTAL_KEYS = (
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "initializer_range",
)
#: The keys that every model type has.
COMMON_KEYS = ("model_type", "tie_word_embeddings", *INCIDENTAL_KEYS)
#: The vocabulary size of the tiny model that `--rehearse` trains. It is odd, so tensor parallelism must pad it.
TOY_VOCABULARY = 259
#: The last parts of the names that transformers' models give their token embedding.
_EMBEDDING_SUFFIXES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


class LanguageSpec(FamilySpec):
    """What the specs of all language models share: how `from_pretrained` treats their configs and their weights."""

    #: Whether the head is tied to the embedding where a config does not say.
    ties_by_default: ClassVar[bool] = True

    def read_config(self, stored: Config) -> Config:
        """Return a source's config as it is. Raises InputError if the model attends in both directions."""
        if stored.get("is_causal") is False:
            raise InputError(
                "model.source has is_causal = false: each token attends to later tokens, so the model cannot learn to "
                "predict them. Name a causal language model."
            )
        return stored

    def ties_head(self, config: Config) -> bool:
        """Return whether the config ties the head to the embedding."""
        return bool(config.get("tie_word_embeddings", self.ties_by_default))

    def config_warnings(self, config: Config) -> list[str]:
        """Warn of a rotary base that transformers ignores, and of random weights that would all be zero."""
        warnings = []
        theta = find_ignored_rope_theta(config)
        if theta is not None:
            warnings.append(
                "the source's config has rope_scaling beside rope_parameters, so transformers and this job ignore the "
                f"rope_theta = {theta} in the latter. To keep it, set model.config.rope_theta = {theta}"
            )
        if config.get("initializer_range") == 0:
            warnings.append("model.config.initializer_range is 0: random weights start as zeros, and cannot learn")
        return warnings

    def changes_by_weights(self, config: Config, tensors: Mapping[str, StoredTensor]) -> Mapping[str, ConfigChange]:
        """Untie a head that is stored with other values than the embedding, as `from_pretrained` does.

        `tensors` describes the pretrained weights. The result maps each config key that must change to its new value
        and the reason, and is empty if the config fits the weights.
        """
        if not self.ties_head(config):
            return {}
        head = _find_tensor(tensors, suffixes=("lm_head.weight",))
        embedding = _find_tensor(tensors, suffixes=_EMBEDDING_SUFFIXES)
        if head is None or embedding is None or have_same_values(head, embedding):
            return {}
        reason = f"its {head.key} differs from its {embedding.key}"
        return {"tie_word_embeddings": ConfigChange(value=False, reason=reason)}

    def find_head(self, tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
        """Return the head, or else the embedding, since a head that is tied to it is not stored."""
        head = _find_tensor(tensors, suffixes=("lm_head.weight",))
        return head or _find_tensor(tensors, suffixes=_EMBEDDING_SUFFIXES)


class CausalSpec(LanguageSpec):
    """The base of a language family's spec. A subclass lists its config's keys, and this class checks and merges."""

    #: Per model type, transformers' default for each size. None means that the size follows from the others.
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]]
    #: Per model type, the config's keys that are neither sizes nor `COMMON_KEYS`.
    other_keys: ClassVar[Mapping[str, Collection[str]]]
    #: Maps each alias that transformers accepts to its canonical key, such as GPT-2's hidden_size to n_embd.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: The keys that hold a dropout probability.
    dropout_keys: ClassVar[Collection[str]]

    def merge_as_format_1(self, base: Config, overrides: Config) -> Config:
        """Merge as for a run that began with checkpoint format 1, so that such a run resumes with the same model.

        That format used a plain dictionary update. The overrides are not validated, and aliases or rope keys in them do
        not take precedence over another spelling in `base`.
        """
        return self.merge({**base, **overrides}, {})

    def merge(self, base: Config, overrides: Config) -> Config:
        """Return the source's config `base` with the job's overrides applied.

        Aliases are renamed to their canonical keys. If the job overrides any rope key, all rope settings are folded
        into one `rope_parameters` table. Raises InputError for a source that is quantized other than to NF4, and for an
        override that transformers would ignore, or would fail on only later.
        """
        self._require_agreeing_aliases(overrides)
        base = self._resolve_aliases(drop_paths_with_credentials(base))
        overrides = self._resolve_aliases(overrides)

        model_type = str(overrides.get("model_type", base.get("model_type", self.name)))
        self._require_known_keys(model_type, base, overrides)
        base = drop_quantization_settings(base)

        if self._has_rope(model_type) and any(key in overrides for key in ROPE_KEYS):
            base = apply_rope_overrides(base, overrides)
            overrides = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
        config = {"model_type": model_type, **base, **overrides}

        for key in self.default_sizes[model_type]:
            if config.get(key) is not None:
                require_count(key, config[key])
        require_valid_overrides(overrides, dropout_keys=self.dropout_keys, vocabulary=self.size(config, "vocab_size"))
        return config

    def _require_agreeing_aliases(self, overrides: Config) -> None:
        """Raise InputError if the job sets both a key and its alias, to different values."""
        for alias, key in self.aliases.items():
            if alias in overrides and key in overrides and overrides[alias] != overrides[key]:
                raise InputError(f"model.config.{alias} is another name for {key}, but their values differ. Keep one.")

    def _resolve_aliases(self, config: Config) -> DocumentTable:
        """Rename each alias to its key. Where a config has both names, transformers takes the alias's value."""
        renamed = {key: value for key, value in config.items() if key not in self.aliases}
        for alias, key in self.aliases.items():
            if alias in config:
                renamed[key] = config[alias]
        return renamed

    def _has_rope(self, model_type: str) -> bool:
        return "rope_parameters" in self.other_keys[model_type]

    def _known_keys(self, model_type: str) -> set[str]:
        """Return every config key that a model of this type reads."""
        return {*COMMON_KEYS, *self.default_sizes[model_type], *self.other_keys[model_type]}

    def _require_known_keys(self, model_type: str, base: Config, overrides: Config) -> None:
        """Refuse an override of a key that the model does not read, unless it only repeats the source's value."""
        known = self._known_keys(model_type)
        if self._has_rope(model_type):
            known.update(ROPE_KEYS)

        for key, value in overrides.items():
            if key in known:
                continue
            hint = suggest(key, known)
            if key not in base:
                raise InputError(f"unknown key model.config.{key} for {model_type}. {hint}")
            if value != base[key]:
                raise InputError(f"model.config.{key} is in the source's config, but a {model_type} ignores it. {hint}")

    def with_layers(self, config: Config, layers: int) -> Config:
        return self.merge(config, {"num_hidden_layers": layers})

    def without_dropout(self, config: Config) -> Config:
        return {**config, **dict.fromkeys(self.dropout_keys, 0.0)}

    def identity(self, config: Config) -> Config:
        """Return the part of the config that must stay the same for a run to resume.

        That is every key that affects what the model computes, except dropout. Default sizes are filled in and the rope
        is normalized, so that two spellings of the same settings compare equal.
        """
        model_type = config["model_type"]
        default_sizes = self.default_sizes[model_type]
        keys = self._known_keys(model_type).difference(INCIDENTAL_KEYS, self.dropout_keys)
        if self._has_rope(model_type):
            keys.difference_update(ROPE_KEYS)

        identity = {key: config.get(key, default_sizes.get(key)) for key in sorted(keys)}
        if self._has_rope(model_type):
            identity["rope_parameters"] = resolve_rope_parameters(config)
        return identity

    def base_identity(self, config: Config) -> Config:
        """Return the part of `identity` that a LoRA adapter depends on.

        The context length is left out for a model with unscaled rope, because it does not affect the results there.
        """
        identity = dict(self.identity(config))
        if self._has_rope(config["model_type"]) and identity["rope_parameters"].get("rope_type") == "default":
            identity.pop("max_position_embeddings", None)
        return identity

    def size(self, config: Config, key: str, derived: int = 0) -> int:
        """Return the size `key` from the config, or transformers' default if the key is absent.

        If that value is None, transformers computes the size from others. The caller passes that result as `derived`.
        Without it, the result is 0 for "not stated".
        """
        default = self.default_sizes[config["model_type"]].get(key)
        return config.get(key, default) or derived


def _find_tensor(tensors: Mapping[str, StoredTensor], suffixes: tuple[str, ...]) -> StoredTensor | None:
    """Return the tensor with the shortest name that ends in one of `suffixes`, or None if there is none.

    Only whole dotted parts match: "wte.weight" matches "transformer.wte.weight", but not "my_wte.weight".
    """
    dotted_suffixes = tuple(f".{suffix}" for suffix in suffixes)
    names = [name for name in tensors if f".{name}".endswith(dotted_suffixes)]
    if not names:
        return None
    return tensors[min(names, key=len)]
