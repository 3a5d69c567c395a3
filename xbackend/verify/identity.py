"""Check that two `xb verify` traces record the same training, before their numbers are compared.

A `TrainingIdentity` has the model config, the optimizer settings, the seed, and digests of the weights and the data.
"""

from collections.abc import Iterator

from xbackend.errors import InputError
from xbackend.spec.registry import find_family_by
from xbackend.verify.trace import JsonObject, TrainingIdentity

#: The message for a difference in each digest, by its key in the trace file. The digests would tell a user nothing.
_DIGEST_MISMATCH_MESSAGES = {
    "data": "the samples differ",
    "weights": "the starting weights differ",
    "fingerprints.data": "the data's files differ",
    "fingerprints.weights": "the starting weights differ",
    "fingerprints.adapter": "the starting adapters differ",
}
#: Trace format 1 has these keys at the top of a model's config. Format 2 has them within `rope_parameters`.
_FORMAT_1_ROPE_KEYS = ("rope_theta", "rope_scaling")


def require_same_training(first: TrainingIdentity, second: TrainingIdentity) -> None:
    """Raise an InputError that lists the differences, unless the two identities describe the same training."""
    first_fields = _dump_in_current_format(first)
    second_fields = _dump_in_current_format(second)

    # Trace format 1 has no fingerprints to compare.
    if first.fingerprints is None or second.fingerprints is None:
        del first_fields["fingerprints"]
        del second_fields["fingerprints"]

    # Two digests can have the same message, so duplicates are removed.
    differences = dict.fromkeys(_describe_differences("", first_fields, second_fields))
    if differences:
        raise InputError(f"the traces are not of the same training: {'; '.join(differences)}.")


def _dump_in_current_format(identity: TrainingIdentity) -> JsonObject:
    """Return the identity as it is stored in a trace file, with a format 1 model config converted to current keys."""
    fields = identity.model_dump(by_alias=True)
    model_type = identity.model.get("model_type")
    family = find_family_by("model_types", model_type) if model_type else None

    is_format_1 = identity.fingerprints is None
    if is_format_1 and family is not None:
        config = {key: value for key, value in identity.model.items() if key not in _FORMAT_1_ROPE_KEYS}
        config.update(family.identity(identity.model))
        fields["model"] = config
    return fields


def _describe_differences(path: str, first: object, second: object) -> Iterator[str]:
    """Yield a phrase for each value in which two nested dictionaries differ. `path` is their own dotted key."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            inner_path = f"{path}.{key}".lstrip(".")
            yield from _describe_differences(inner_path, first.get(key), second.get(key))
    elif first != second:
        yield _DIGEST_MISMATCH_MESSAGES.get(path, f"{path} is {first} in one and {second} in the other")
