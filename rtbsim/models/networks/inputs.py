"""The input layers, which map features to a tensor whose shape new categories do not change."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn import functional

from rtbsim.models.encoding import Encoder

EMBEDDING_SIZE = 16
MIN_CATEGORY_ROWS = 20
EMBEDDING_SUFFIX = "input_layer.embedding"
"""The end of an embedding table's name in a network's `state_dict`."""
EMBEDDING_GAIN = 10.0
"""The factor on each update of an embedding, because a category has a gradient in few steps."""
_INITIAL_STD = 0.03


@dataclass(frozen=True)
class NetworkInput:
    """The encoded features of some rows. Indexing selects a batch.

    numeric: rows × standardised numeric features.
    categories: rows × category indicators, or None if there are no categories.
    """

    numeric: np.ndarray
    categories: csr_array | None

    @classmethod
    def from_log(cls, log: pl.DataFrame, encoder: Encoder) -> Self:
        """Encode the features of `log` with `encoder`."""
        dense, sparse = encoder.build_matrices(log)
        numeric = np.ascontiguousarray(dense.T, dtype=np.float32)
        count = encoder.category_count
        return cls(numeric, sparse[:, :count] if sparse is not None and count else None)

    def __len__(self) -> int:
        return len(self.numeric)

    def __getitem__(self, indices: np.ndarray) -> NetworkInput:
        categories = None if self.categories is None else self.categories[indices]
        return NetworkInput(self.numeric.take(indices, axis=0), categories)


def fit_encoder(log: pl.DataFrame) -> Encoder:
    """Return an encoder without the rare categories of `log`, which a network would overfit."""
    encoder = Encoder.fit(log)
    dense, sparse = encoder.build_matrices(log)
    if sparse is None:
        return encoder
    row_counts = np.append(np.zeros(1 + len(dense)), sparse.sum(axis=0))
    categories = {
        name: encoder.categories[name].filter(row_counts[columns] >= MIN_CATEGORY_ROWS)
        for name, columns in encoder.get_category_slices().items()
    }
    return replace(encoder, categories=categories)


class InputLayer(nn.Module):
    """The base class of the input layers: a table with an embedding for each category and tag.

    row_shape: the shape of the output for one row.
    gain: the factor on the stored embeddings, and therefore on their learning rate.
    """

    def __init__(
        self, encoder: Encoder, embedding_size: int, row_shape: tuple[int, ...], gain: float
    ) -> None:
        super().__init__()
        self.row_shape = row_shape
        self._gain = gain
        scale = _INITIAL_STD / gain
        self.embedding = nn.Parameter(torch.randn(encoder.category_count, embedding_size) * scale)

    def to_tensor(self, values: np.ndarray, dtype: type[np.generic] = np.float32) -> Tensor:
        """Copy `values` to this layer's device."""
        return torch.from_numpy(values.astype(dtype)).to(self.embedding.device)

    def _sum_embeddings(self, categories: csr_array, offsets: np.ndarray) -> Tensor:
        """Return a sum of embeddings for each run of entries, which starts at one of `offsets`."""
        return functional.embedding_bag(
            self.to_tensor(categories.indices, np.int64),
            self.embedding,
            self.to_tensor(offsets, np.int64),
            mode="sum",
            per_sample_weights=self.to_tensor(self._gain * categories.data),
        )


class FlatInputLayer(InputLayer):
    """The numeric features, followed by the sum of the embeddings of any categories and tags."""

    def __init__(self, encoder: Encoder, gain: float = EMBEDDING_GAIN) -> None:
        embedding_size = EMBEDDING_SIZE if encoder.categories else 0
        width = len(encoder.numeric_features) + embedding_size
        super().__init__(encoder, embedding_size, (width,), gain)
        self.width = width

    def forward(self, features: NetworkInput) -> Tensor:
        """Return a tensor of rows × `width`."""
        numeric = self.to_tensor(features.numeric)
        categories = features.categories
        if categories is None:
            padding = self.width - numeric.shape[1]
            return functional.pad(numeric, (0, padding)) if padding else numeric
        embedding_sum = self._sum_embeddings(categories, categories.indptr[:-1])
        return torch.cat([numeric, embedding_sum], dim=1)


class FieldInputLayer(InputLayer):
    """An embedding for each field, in the order of `list_field_names`.

    A numeric field gives its standardised value times a learned vector, a categorical field the
    embedding of its category, and a list of tags the sum of their embeddings.
    """

    def __init__(self, encoder: Encoder, embedding_size: int) -> None:
        row_shape = (len(list_field_names(encoder)), embedding_size)
        super().__init__(encoder, embedding_size, row_shape, EMBEDDING_GAIN)
        vectors = torch.randn(len(encoder.numeric_features), embedding_size) * _INITIAL_STD
        self.numeric_vectors = nn.Parameter(vectors)
        category_counts = [len(categories) for categories in encoder.categories.values()]
        self._categorical_field_count = len(category_counts)
        self._field_indices = np.arange(len(category_counts)).repeat(category_counts)

    def forward(self, features: NetworkInput) -> Tensor:
        """Return a tensor of rows × fields × embedding size."""
        numeric = self.to_tensor(features.numeric)[:, :, None] * self.numeric_vectors
        field_count = self._categorical_field_count
        categories = features.categories
        if categories is None:
            return functional.pad(numeric, (0, 0, 0, field_count))
        # The encoder writes a row's entries in field order, so each field is one run of entries.
        row_count = len(features)
        row_indices = np.arange(row_count).repeat(np.diff(categories.indptr))
        run_indices = row_indices * field_count + self._field_indices[categories.indices]
        offsets = np.searchsorted(run_indices, np.arange(row_count * field_count))
        embeddings = self._sum_embeddings(categories, offsets)
        return torch.cat([numeric, embeddings.unflatten(0, (row_count, field_count))], dim=1)


def list_field_names(encoder: Encoder) -> list[str]:
    """Return the numeric features of `encoder`, followed by its categorical features."""
    return [*encoder.numeric_features, *encoder.categories]


def remap_embedding(embedding: np.ndarray, source: Encoder, target: Encoder) -> np.ndarray:
    """Reorder `embedding` from the categories of `source` to those of `target`; new ones are 0."""
    dense_width = 1 + len(target.numeric_features)
    one_based_indices = np.arange(source.width) - (dense_width - 1.0)
    indices = target.remap_coefficients(one_based_indices, source)[dense_width:]
    return np.pad(embedding, ((1, 0), (0, 0)))[indices[: target.category_count].astype(int)]
