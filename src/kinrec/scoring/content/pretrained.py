"""Text as vectors of a pretrained static embedding. The model is read by `fit` and `update`, never by a query."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from kinrec.scoring.content.blocks import PCA_SAMPLE_SIZE, VectorBlock, compute_principal_components
from kinrec.scoring.content.tokens import MAX_TEXT_LENGTH
from kinrec.utils.arrays import FloatArray, SparseMatrix
from kinrec.utils.errors import KinrecError, require_extra
from kinrec.utils.type_tags import register_persistent_type


@register_persistent_type("content.pretrained_block")
@dataclass(frozen=True)
class PretrainedBlock(VectorBlock):
    #: A model2vec model: a name on the Hugging Face hub, or an absolute directory path.
    text_model: str

    @classmethod
    def from_texts(cls, values: pl.Series, text_model: str) -> Self:
        text_model = str(Path(text_model).resolve()) if Path(text_model).is_dir() else text_model
        vectors = _embed_texts(values.drop_nulls().gather_every(values.count() // PCA_SAMPLE_SIZE + 1), text_model)
        return cls(values.name, *compute_principal_components(vectors), text_model)

    @property
    def name(self) -> str:
        return f"{self.column} (pretrained)"

    def encode(self, values: pl.Series) -> SparseMatrix:
        vectors = _embed_texts(values, self.text_model)
        if vectors.shape[1] != len(self.mean):
            raise KinrecError(
                f"text_model {self.text_model!r} has {vectors.shape[1]} dimensions, but had {len(self.mean)} in the "
                "fit. Restore it, or fit again."
            )
        return self._project_vectors(vectors)


def _embed_texts(values: pl.Series, text_model: str) -> FloatArray:
    """Return an array of shape (len(values), dim), with zeros for gaps."""
    texts = values.str.head(MAX_TEXT_LENGTH).fill_null("").to_list()
    return np.asarray(_load_text_model(text_model).encode(texts), np.float32)


@lru_cache(maxsize=1)
def _load_text_model(text_model: str) -> Any:
    with require_extra("text"):
        from model2vec import StaticModel
    try:
        return StaticModel.from_pretrained(text_model, force_download=False)
    except Exception as error:  # The hub client, the tokenizer and safetensors share no exception type.
        raise KinrecError(
            f"Cannot load text_model {text_model!r}, which must be a model2vec directory or hub name: {error}"
        ) from error
