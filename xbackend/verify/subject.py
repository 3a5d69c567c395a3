"""Checks that two traces describe the same training, before their numbers are compared.

A trace is the record of a few updates that `xb verify` makes. Its `Subject` has the model config, the optimizer
settings, the seed, and digests of the weights and the data.
"""

from collections.abc import Iterator

from xbackend.errors import InputError
from xbackend.spec.registry import family_with
from xbackend.verify.trace import JsonObject, Subject

#: What it means when two subjects differ in a digest. The digests themselves would tell a user nothing.
_DIGEST_MEANINGS = {
    "data": "the samples differ",
    "weights": "the starting weights differ",
    "fingerprints.data": "the data's files differ",
    "fingerprints.weights": "the starting weights differ",
    "fingerprints.adapter": "the starting adapters differ",
}
#: Trace format 1 has these keys at the top of a model's config. Format 2 has them within `rope_parameters`.
_FORMAT_1_ROPE_KEYS = ("rope_theta", "rope_scaling")


def require_same_subject(first: Subject, second: Subject) -> None:
    """Raise an InputError that lists the differences, unless the two subjects describe the same training."""
    first_fields = _fields_in_current_spelling(first)
    second_fields = _fields_in_current_spelling(second)

    # Trace format 1 has no fingerprints to compare.
    if first.fingerprints is None or second.fingerprints is None:
        del first_fields["fingerprints"]
        del second_fields["fingerprints"]

    # Two digests can mean the same thing, which is then said once.
    differences = dict.fromkeys(_describe_differences("", first_fields, second_fields))
    if differences:
        raise InputError(f"the traces are not of the same training: {'; '.join(differences)}.")


def _fields_in_current_spelling(subject: Subject) -> JsonObject:
    """Return the subject as a dictionary. A model's config from trace format 1 is converted to the current keys."""
    fields = subject.model_dump()
    model_type = subject.model.get("model_type")
    family = family_with("model_types", model_type) if model_type else None

    is_format_1 = subject.fingerprints is None
    if is_format_1 and family is not None:
        config = {key: value for key, value in subject.model.items() if key not in _FORMAT_1_ROPE_KEYS}
        config.update(family.identity(subject.model))
        fields["model"] = config
    return fields


def _describe_differences(path: str, first: object, second: object) -> Iterator[str]:
    """Yield a phrase for each value in which two nested dictionaries differ. `path` is their own dotted key."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            inner_path = f"{path}.{key}".lstrip(".")
            yield from _describe_differences(inner_path, first.get(key), second.get(key))
    elif first != second:
        yield _DIGEST_MEANINGS.get(path, f"{path} is {first} in one and {second} in the other")
