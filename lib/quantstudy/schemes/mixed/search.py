"""A search for mixed precision: what it may choose from, what it has measured, and what it chose."""

from collections import Counter

from pydantic import BaseModel

from quantstudy.schemes.formats import UNQUANTIZED, Format

Choice = list[str]  # a format's name for each unit

SENSITIVITY_TOKENS = 4096  # of the calibration text
SENSITIVITY_BATCH_TOKENS = 2048
MOST_TRIALS = 3
TRIAL_TOKENS = 10_000  # about, of held-out text


class Unit(BaseModel):
    """Layers of one block that must share a format, because vLLM fuses them."""

    block: int
    parent: str  # the module that holds them, with `*` for the block's number
    layers: list[str]
    is_expert: bool
    parameters: int
    bits: dict[str, float]  # of a weight with its scales, in each format that it can take
    kl: dict[str, float] = {}  # that each format would add, as one pass over the calibration text predicts it

    @property
    def stack(self) -> str:
        """What the model calls its list of blocks, such as `layers`."""
        return self.parent.partition(".*")[0].rpartition(".")[2]

    @property
    def module(self) -> str:
        """The parent's name within its block, such as `self_attn`."""
        return self.parent.partition(".*")[2].removeprefix(".")

    @property
    def label(self) -> str:
        if self.is_expert:
            return "experts"
        names = ", ".join(layer.removesuffix("_proj") for layer in self.layers)
        return f"{self.module}: {names}" if self.module else names


class Point(BaseModel):
    """A mix of formats on the front of size against divergence."""

    bits: float
    predicted_kl: float


class Trial(Point):
    """A mix that was served, and scored on text that neither calibrates nor judges it."""

    kl: float | None = None
    recovery: float | None = None
    budget_used: float | None = None  # above 1 is outside; None if it was too large to serve


class Search(BaseModel):
    bits: float | None  # the most that a weight may take on average; None to search for the accuracy budget
    formats: list[Format]  # smallest first
    units: list[Unit] = []
    slowness: dict[str, float] = {}  # of each format, against the fastest
    front: list[Point] = []
    trials: list[Trial] = []
    choice: Choice = []
    key: str = ""  # a digest of all that the choice depends on
    seconds: float = 0  # spent on scoring units, choosing, and quantizing candidates

    def point(self, choice: Choice) -> Point:
        chosen = list(zip(self.units, choice, strict=True))
        stored_bits = sum(unit.parameters * unit.bits[name] for unit, name in chosen)
        return Point(
            bits=stored_bits / sum(unit.parameters for unit in self.units),
            predicted_kl=sum(unit.kl.get(name, 0) for unit, name in chosen),
        )

    @property
    def smallest(self) -> Choice:
        return [min(unit.bits, key=unit.bits.__getitem__) for unit in self.units]

    def describe(self) -> str:
        if not self.choice:
            aim = f"at most {self.bits:g} bits" if self.bits else "the accuracy budget"
            names = ", ".join(stored_as.name for stored_as in self.formats)
            return f"mixed precision for {aim}, to be chosen from {names}"
        parameters: Counter[str] = Counter()
        for unit, name in zip(self.units, self.choice, strict=True):
            parameters[name] += unit.parameters
        shares = [f"{count / parameters.total():.0%} {name}" for name, count in parameters.most_common()]
        return f"mixed precision at {self.point(self.choice).bits:.2f} bits: {', '.join(shares)}"

    def chosen_formats(self) -> list[Format]:
        return [stored_as for stored_as in self.formats if stored_as.name in self.choice and stored_as != UNQUANTIZED]
