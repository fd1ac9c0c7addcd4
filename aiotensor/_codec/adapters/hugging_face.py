"""The inputs and outputs of transformers' models.

Outputs and caches travel by their attributes. But a function that is annotated with `ModelOutput`
returns one of hundreds of subclasses, which holds a cache, which holds layers. So allowing one of
these allows all that transformers defines.
"""

import importlib
from typing import Any

from aiotensor._codec.adapters.table import (
    FAMILIES,
    VALUE_CLASSES,
    Family,
    adapted_in,
    adapts,
    extends,
    package_of,
)

_caches: Any = importlib.import_module("transformers.cache_utils")
_outputs: Any = importlib.import_module("transformers.modeling_outputs")
_tokenization: Any = importlib.import_module("transformers.tokenization_utils_base")

_GENERATION = "transformers.generation.utils"
"""Where the outputs of `generate` are. It is slow to import, and a mere client lacks it."""


def _has_stock_state(cls: Any) -> bool:
    stock = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    return stock and package_of(cls.__getstate__) == package_of(cls.__setstate__) == "transformers"


# Its own state leaves out `n_sequences`.
@adapts(
    _tokenization.BatchEncoding,
    to_data=lambda batch: (vars(batch),),
    covers=_has_stock_state,
    over_pickle=True,
)
def _batch(cls: Any, attributes: dict[str, Any]) -> Any:
    if not isinstance(attributes.get("data"), dict):
        raise ValueError("its data is missing")
    batch = cls.__new__(cls)
    vars(batch).update(attributes)
    return batch


_LAYERS = [cls for name, cls in vars(_caches).items() if name.endswith("CacheLayerMixin")]
_is_output = extends(_outputs.ModelOutput, _caches.Cache)


def _is_member(cls: type) -> bool:
    return package_of(cls) == "transformers" and (_is_output(cls) or extends(*_LAYERS)(cls))


def _load(module: str) -> None:
    if module == _GENERATION:
        importlib.import_module(module)


FAMILIES.append(Family(_is_output, _is_member, _load))
FAMILIES.append(Family(extends(_tokenization.BatchEncoding), adapted_in("tokenizers")))
VALUE_CLASSES.extend(_LAYERS)  # A cache that grows holds the class of its next layer.
