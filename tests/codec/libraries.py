"""Values of other libraries. Each function yields what to annotate, a value, and its picture."""

import array
import datetime as dt
import enum
import io
import re
from decimal import Decimal
from functools import cache
from typing import Generic, TypeVar

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
import torch
from pydantic_core import PydanticCustomError

from .support import picture

tensordict = pytest.importorskip("tensordict")
TensorDict, lazy_stack = tensordict.TensorDict, tensordict.lazy_stack

T = TypeVar("T")


class Role(enum.Enum):
    USER = "user"


class Message(pydantic.BaseModel):
    role: Role
    sent: dt.datetime | None = None
    _seen: int = pydantic.PrivateAttr(3)

    @pydantic.field_validator("sent")
    @classmethod
    def recent(cls, sent):
        if sent.year < 2000:
            raise PydanticCustomError("too_old", "{year} is too old", {"year": sent.year})
        return sent


class Page(pydantic.BaseModel, Generic[T], extra="allow"):
    items: list[T]


class Settings(pydantic.BaseModel, frozen=True):
    url: pydantic.HttpUrl
    database: pydantic.PostgresDsn
    key: pydantic.SecretStr
    host: pydantic.IPvAnyAddress
    pattern: re.Pattern


@pydantic.dataclasses.dataclass
class Event:
    when: dt.datetime


def invalid(**fields):
    try:
        Message(**fields)
    except pydantic.ValidationError as error:
        return error


def pydantics():
    def show(model):
        return repr(model), model.model_fields_set, model.__pydantic_private__

    message = Message(role="user", sent="2020-01-01T00:00:00+02:00")
    yield Message, message, show
    yield Page[Message], Page[Message](items=[message], more=1), show
    yield Page[Message], Page(items=[message]), show
    root = pydantic.RootModel[dict[str, Message | int]]
    yield root, root({"a": message}), repr
    urls = {"url": "http://a.example/b?c", "database": "postgres://u@a,b/c"}
    settings = Settings(**urls, key="k", host="::1", pattern="(?i)a+")
    yield Settings, settings, pydantic.BaseModel.model_dump
    yield int, message.sent, repr
    yield Event, Event("2020-01-01T00:00:00Z"), repr
    yield Message, invalid(role="nobody", sent="1999-01-01"), lambda e: (str(e), e.errors())


@attrs.frozen(cache_hash=True)
class Tag:
    role = attrs.field(type=Role)


class Row(msgspec.Struct, kw_only=True):
    tag: Tag
    size: int
    note: str | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self):
        self.size *= 2


def records():
    yield Tag, Tag(Role.USER), lambda tag: tag
    yield list[Row], [Row(tag=Tag(Role.USER), size=1)], repr
    yield array.array, array.array("h", [1, -2]), repr
    file = io.BytesIO(b"abc")
    file.seek(1)
    yield io.BytesIO, file, lambda file: (file.getvalue(), file.tell())


def images():
    from PIL import Image, PngImagePlugin

    def show(image):
        return image.mode, image.format, repr(image.info), image.convert("RGBA").tobytes()

    noise = Image.frombytes("RGBA", (5, 4), bytes(range(80)))
    text = PngImagePlugin.PngInfo()
    text.add_itxt("note", "hello", "en", "note")
    files = {
        "JPEG": (noise.convert("RGB"), {"dpi": (72, 72)}),
        "PNG": (noise.quantize(4), {"pnginfo": text}),
        "GIF": (noise.convert("P"), {"transparency": 1}),
        "TIFF": (noise, {"dpi": (72, 72)}),
        "WEBP": (noise, {}),
    }
    for kind, (image, options) in files.items():
        image.save(file := io.BytesIO(), kind, **options)
        yield Image.Image, Image.open(file), show
    for image in noise.quantize(4), noise.convert("1"), Image.new("F", (3, 0)):
        yield Image.Image, image, show


def hugging_face():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BatchEncoding, BatchFeature
    from transformers.cache_utils import DynamicCache
    from transformers.modeling_outputs import CausalLMOutputWithPast
    from transformers.utils import ModelOutput

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encoding = tokenizer.encode("a b")
    batch = BatchEncoding({"input_ids": [encoding.ids]}, encoding, "pt")
    yield BatchEncoding, batch, lambda b: (picture(b.data), b.word_ids(), b.n_sequences)
    yield BatchFeature, BatchFeature({"pixels": torch.ones(2)}), lambda b: picture(b.data)

    def show(output):
        layers = [picture(vars(layer)) for layer in output.past_key_values.layers]
        return list(output), picture(output.logits), output.logits is output["logits"], layers

    cached = DynamicCache()
    cached.update(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 2, 2), 0)
    yield ModelOutput, CausalLMOutputWithPast(logits=torch.ones(2), past_key_values=cached), show


@tensordict.tensorclass
class Step:
    reward: torch.Tensor
    note: str
    action: torch.Tensor | None = None


def tensordicts():
    def make(**options):
        return TensorDict({"a": torch.rand(3, 2), "n": {"b": torch.arange(3)}}, [3], **options)

    def show(td):
        entries = sorted(td.to_tensordict().flatten_keys().to_dict().items())
        return picture(entries), td.batch_size, td.names, td.device, td.is_locked

    noted = make().set("note", "text")
    stacks = lazy_stack([make(), make()], 1), lazy_stack([noted, noted]).lock_()
    for td in make(device="cpu", names=["t"]), TensorDict({}, [3]), make().lock_(), noted, *stacks:
        yield tensordict.TensorDictBase, td, show
    yield Step, Step(torch.ones(3), "text", batch_size=[3]), show
    yield TensorDict, noted.consolidate(), lambda td: (show(td.copy()), td.is_consolidated())
    yield TensorDict, make().lock_().consolidate(), show


def pandas():
    import pandas as pd

    def show_index(index):
        freq = getattr(index, "freq", None)
        return type(index), repr(index.dtype), index.names, repr(index.tolist()), freq

    def show(frame):
        dtypes = [frame.dtype] if frame.ndim == 1 else frame.dtypes.tolist()
        facts = frame.attrs, frame.flags.allows_duplicate_labels, getattr(frame, "name", None)
        cells = repr(frame.astype(object).to_numpy().tolist())
        return dtypes, facts, cells, [show_index(axis) for axis in frame.axes]

    days = pd.date_range("2020-03-28", periods=3, tz="Europe/Paris", name="day")
    columns = {
        "x": [0.5, np.nan, -0.0],
        "y": [1.0, 2.0, 3.0],
        "n": np.arange(3, dtype="u1"),
        "masked": pd.array([1, None, 3], "Int64"),
        "flag": pd.array([True, None, False]),
        "text": ["a", None, "é"],
        "string": pd.array(["a", None, ""], "string[python]"),
        "objects": np.array(["a", "b", "c"], object),
        "mixed": [pd.NA, pd.Timestamp("2020", tz="UTC"), [Decimal(1), pd.NaT]],
        "category": pd.Categorical(["u", None, "v"], ["v", "u", "w"], ordered=True),
        "bins": pd.cut([1, 2, 3], 2),
        "zoned": days,
        "naive": days.tz_localize(None).as_unit("s"),
        "span": days - days[0],
        "month": pd.period_range("2020", periods=3, freq="M"),
    }
    frame = pd.DataFrame(columns).astype({"objects": object})
    frame.attrs["source"] = "test"
    numbers = pd.DataFrame(np.ones((2, 3))).set_flags(allows_duplicate_labels=False)
    others = frame.set_index(days), frame.set_index(["n", "category"]), frame[:0], frame[[]]
    for each in frame, numbers, *others, frame[["x", "x"]][::2], frame["zoned"], frame.dtypes:
        yield pd.DataFrame, each, show
    yield pd.Series, pd.Series(["a", None] * 600)[1:], show
    for name in "x", "text", "objects", "bins", "month", "span":
        yield pd.Index, pd.Index(frame[name]), show_index
    scalars = [days[1], days[1] - days[0], pd.Period("2020-01"), pd.Interval(1, 2)]
    yield pd.Series, scalars, repr


def arrow():
    pa = pytest.importorskip("pyarrow")
    import pandas as pd

    columns = {
        "n": [1, None, 3],
        "flag": [True, None, False],
        "text": ["a", None, "é"],
        "nothing": [None] * 3,
        "money": [Decimal("1.5"), None, Decimal(2)],
        "when": pa.array([1, 2, None], pa.timestamp("ms", "UTC")),
        "day": [dt.date(2020, 1, 1)] * 3,
        "lists": [[{"a": 1}], None, [{"a": None}, None]],
        "pairs": pa.array([[1, 2], [3, 4], None], pa.list_(pa.float32(), 2)),
        "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "coded": pa.array(["a", "b", "a"]).dictionary_encode(),
    }
    table = pa.table(columns, metadata={"source": "test"})

    def show(table):
        return table.schema, table.schema.metadata, table.to_pylist()

    for each in table, pa.concat_tables([table[1:], table[:1]]), table.to_batches()[0], table[:0]:
        yield pa.Table, each, show
    yield pa.Array, pa.array(range(100))[7:9], lambda array: array
    yield pd.Series, pd.Series([[1], None], dtype=pd.ArrowDtype(pa.list_(pa.int8()))), repr


def polars():
    pl = pytest.importorskip("polars")
    columns = {
        "": [1, None, 3],
        "x": [0.5, float("nan"), None],
        "flag": [True, None, False],
        "text": ["a", None, "é"],
        "bytes": [b"a", None, b""],
        "nothing": [None] * 3,
        "money": [Decimal("1.50"), None, Decimal(2)],
        "day": [dt.date(2020, 1, 1), None, dt.date(1, 1, 1)],
        "when": pl.Series([1, 2, None], dtype=pl.Datetime("ms", "Europe/Paris")),
        "time": [dt.time(1), dt.time(2), None],
        "span": [dt.timedelta(1)] * 3,
        "category": pl.Series(["a", None, "b"], dtype=pl.Categorical),
        "enum": pl.Series(["a", None, "a"], dtype=pl.Enum(["b", "a"])),
        "lists": [[[1], [], None], None, []],
        "pairs": pl.Series([[1, 2], None, [3, None]], dtype=pl.Array(pl.Float32, 2)),
        "record": [{"a": 1, "b": "x"}, None, {"a": None, "b": None}],
    }
    frame = pl.DataFrame(columns)
    for each in frame, frame[:0], frame[1:2], frame.drop_nulls("text"), pl.DataFrame():
        yield pl.DataFrame, each, lambda frame: (frame.schema, repr(frame.rows()))


def sparse():
    sparse = pytest.importorskip("scipy.sparse")
    dense = np.array([[0, 1.5, 0, 0], [2, 0, 0, 3]], "f4")
    for kind in "csr_matrix", "csc_array", "coo_array", "bsr_array", "dia_array", "lil_array":
        yield sparse.sparray, getattr(sparse, kind)(dense), lambda m: picture(m.toarray())
    yield sparse.spmatrix, sparse.dok_matrix(dense), lambda m: dict(m.items())
    unsorted = sparse.csr_array(([1, 2, 0], [1, 0, 0], [0, 3]))
    yield sparse.csr_array, unsorted, lambda m: picture([m.data, m.indices, m.indptr])


def arrays():
    import ml_dtypes

    def show(masked):
        return picture([masked.data, masked.mask, masked.fill_value]), masked.hardmask

    yield np.ndarray, np.ma.array([1.0, 2.0], mask=[0, 1], fill_value=7, hard_mask=True), show
    yield np.ndarray, np.ma.array([1, 2], "i1"), lambda masked: show(masked.view())
    yield np.ndarray, np.rec.array([(1, 2.0)], names="a,b"), picture
    yield int, np.array(["a", None], np.dtypes.StringDType(na_object=None)), repr
    for kind in ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4:
        ones = np.ones((3, 2), kind)
        yield int, [ones.T, kind(1), ones.dtype, np.zeros(2, [("a", kind)]), np.float32], picture


LIBRARIES = {
    make.__name__: cache(lambda make=make: list(make()))
    for make in (
        *(pydantics, records, images, hugging_face, tensordicts),
        *(pandas, arrow, polars, sparse, arrays),
    )
}
