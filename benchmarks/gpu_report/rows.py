"""What the report measures. Every row is timed in every variant. Those that come first are compiled first."""

from typing import Literal, NamedTuple


class Model(NamedTuple):
    """A Hugging Face architecture, with random weights."""

    name: str
    architecture: str
    layers: int
    width: int
    heads: int
    config: tuple[tuple[str, int], ...]


# Few layers, since compile time grows with their number and the load on the card with their size.
LLAMA = Model("Llama", "Llama", 4, 2048, 32, (("num_key_value_heads", 8), ("intermediate_size", 5632)))
GPT2 = Model("GPT-2", "GPT2", 4, 1024, 16, (("bos_token_id", 0), ("eos_token_id", 0)))
BERT = Model("BERT", "Bert", 4, 1024, 16, (("intermediate_size", 4096),))


class Row(NamedTuple):
    model: Model
    attention: Literal["eager", "sdpa"]
    batch: int
    length: int
    dtype: str = "bfloat16"
    training: bool = False  # forward and backward, without an optimiser

    @property
    def title(self) -> str:
        attention = "written out" if self.attention == "eager" else "SDPA"
        job = "training" if self.training else "inference"
        return f"{self.model.name}, {attention}, {self.batch}×{self.length}, {self.dtype}, {job}"

    def shrunk(self) -> "Row":
        """The same in miniature, for a rehearsal."""
        small = {"num_key_value_heads": 1, "intermediate_size": 64}
        config = tuple((name, small.get(name, value)) for name, value in self.model.config)
        model = self.model._replace(layers=1, width=32, heads=2, config=config)
        return self._replace(model=model, batch=min(self.batch, 2), length=8)


ROWS = (
    Row(LLAMA, "eager", 2, 2048),
    Row(LLAMA, "sdpa", 2, 2048),
    Row(LLAMA, "eager", 1, 2048, training=True),
    Row(GPT2, "eager", 8, 1024),
    Row(GPT2, "sdpa", 8, 1024),
    Row(BERT, "eager", 16, 512),
    Row(LLAMA, "eager", 1, 64),  # bound by launches, which is where CUDA graphs pay
    Row(GPT2, "eager", 4, 1024, training=True),
)

EAGER, STOCK, INDUCTOR, ATEN = "eager", "torch.compile", "fxlab, inductor", "fxlab, aten"
COMPILERS = (EAGER, STOCK, INDUCTOR, ATEN)


class Variant(NamedTuple):
    compiler: str
    cuda_graphs: bool

    @property
    def title(self) -> str:
        return f"{self.compiler} with CUDA graphs" if self.cuda_graphs else self.compiler


VARIANTS = (
    *(Variant(compiler, False) for compiler in (EAGER, STOCK, INDUCTOR)),
    *(Variant(compiler, True) for compiler in (STOCK, INDUCTOR, EAGER)),
    *(Variant(ATEN, cuda_graphs) for cuda_graphs in (False, True)),
)
