"""A fast tokenizer's `Encoding`, which a `BatchEncoding` holds for `word_ids` and the like."""

import sys
from typing import Any

from aiotensor._codec.adapters.table import adapts

tokenizers: Any = sys.modules["tokenizers"]


# Its state is JSON, which the library parses into its own types.
@adapts(tokenizers.Encoding, to_data=lambda encoding: (encoding.__getstate__(),), over_pickle=True)
def _encoding(cls: Any, state: bytes) -> Any:
    encoding = cls()
    encoding.__setstate__(state)
    return encoding
