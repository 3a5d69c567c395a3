"""`model.freeze`, as a wrapper around a model family. Engines train only the parameters that require a gradient."""

from collections.abc import Sequence

from torch import nn

from xbackend.errors import InputError
from xbackend.family import Family, FamilyWrapper
from xbackend.modeling.selection import choose_parameters, list_parameters, set_trained


class PartlyFrozenFamily(FamilyWrapper):
    """A family whose model does not train the parameters that match some patterns."""

    def __init__(self, inner: Family, patterns: Sequence[str]) -> None:
        super().__init__(inner)
        self._frozen_names = choose_parameters("model.freeze", patterns, inner)
        if len(self._frozen_names) == len(list_parameters(inner)):
            raise InputError("model.freeze matches every parameter, so nothing would train. Narrow its patterns.")

    def freeze(self, model: nn.Module) -> nn.Module:
        """Freeze the chosen parameters of a model that the inner family has built, and return it."""
        set_trained(model, self._frozen_names, is_trained=False)
        return model

    def build(self) -> nn.Module:
        return self.freeze(self.inner.build())

    def build_plain(self) -> nn.Module:
        return self.freeze(self.inner.build_plain())
