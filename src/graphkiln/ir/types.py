"""The types of values in a graph."""

from dataclasses import dataclass
from functools import cached_property

from graphkiln.ir.dtypes import DType
from graphkiln.ir.symbolic import Shape, Size, product


@dataclass(frozen=True)
class Tensor:
    """An immutable array. Wherever one lies in memory, it is dense and row-major."""

    dtype: DType
    shape: Shape

    @cached_property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype.value}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Ref:
    """A reference to mutable state that the caller owns. Two refs never alias."""

    tensor: Tensor

    def __repr__(self) -> str:
        return f"ref {self.tensor}"


@dataclass(frozen=True)
class Token:
    """The type of an edge that orders side effects and carries no data."""

    def __repr__(self) -> str:
        return "token"


TOKEN = Token()
Type = Tensor | Ref | Token | tuple["Type", ...]
