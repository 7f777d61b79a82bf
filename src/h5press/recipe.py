"""The options of a pack. YAML keys, command-line flags and the Prefect form all come from this one model."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from h5press.errors import RecipeError, is_bucket_url, is_url, refuse_secret_in, refuse_url
from h5press.options import UNSET, as_form, from_text, kinds_of, parse_yaml
from h5press.storage.cache import in_bytes
from h5press.storage.index import Keep

_MOST_RECIPE_BYTES = 4 << 20
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
MASK = "********"
SECRET_NAME = re.compile(
    r"(?:^|[_-]|(?<=[a-z])(?=[A-Z]))(?i:token|secret|password|passwd|pwd|credentials?|"
    r"auth|authorization|api_?key|key)(?:$|[_-])"
)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _are_columns(given: Any) -> bool:
    return given is None or isinstance(given, str) or (isinstance(given, list) and all(type(c) is str for c in given))


def _are_ranges(given: Any) -> bool:
    pairs = given.values() if isinstance(given, dict) and given else [None]
    return all(
        isinstance(p, list | tuple) and len(p) == 2 and all(n is None or _is_number(n) for n in p) for p in pairs
    )


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "no_nans": (_are_columns, "no_nans, or no_nans: [a, b]"),
    "no_missing": (_are_columns, "no_missing, or no_missing: [a, b]"),
    "min_rows": (_is_number, "min_rows: 1000"),
    "min_class_share": (lambda given: _is_number(given) and 0 <= given <= 1, "min_class_share: 0.05"),
    "range": (_are_ranges, "range: {age: [0, 120]}"),
}


def _as_checks(given: Any) -> Any:
    """A built-in check becomes a mapping from its name to its argument."""
    checks: list[Any] = []
    for check in () if given is None else given if isinstance(given, list | tuple) else [given]:
        if isinstance(check, str) and is_code(check):
            checks.append(check)
            continue
        text, equals, value = str(check).partition("=")
        for name, argument in (
            check.items() if isinstance(check, dict) else [(text.strip(), parse_yaml(value, text) if equals else None)]
        ):
            if name not in _CHECKS:
                raise ValueError(
                    f"{name!r} is no built-in check, nor written as file.py:name.{suggest(str(name), [*_CHECKS])[:-1]}"
                )
            if not _CHECKS[name][0](argument):
                raise ValueError(f"write it as in `{_CHECKS[name][1]}`")
            checks.append({name: argument})
    return None if given is None else checks


def parse_duration(text: str) -> float | None:
    """The seconds of `30m`, `6 hours` or `14d`. A bare number is seconds."""
    units = "s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?"
    found = re.fullmatch(rf"([0-9]+\.?[0-9]*|\.[0-9]+)\s*({units})?", text.strip().lower())
    return found and float(found[1]) * _SECONDS[(found[2] or "s")[0]]


PathText = Annotated[str, BeforeValidator(_as_text)]
Lower = BeforeValidator(_lower)
Listed = BeforeValidator(_as_list)
CellKind = Annotated[
    Literal["image", "mask", "audio", "npy", "bytes", "boxes", "class", "classes", "text", "float"], Lower
]


def _option(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Recipe(BaseModel):
    """What to pack, where to, and how."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        json_schema_extra=as_form,
    )

    file: PathText | None = _option("A YAML recipe, read when the run starts. Options given here override it.")
    source: PathText | None = _option(
        "A folder, a data file, an archive, a glob or a pack, here or at a URL; another recipe; or `file.py:name`."
    )
    arrays: dict[str, PathText] | None = _option("Instead of a source: volumes to store whole, as name: path.")
    output: PathText | None = _option(
        "The HDF5 file to write, or a folder pack, as in `train/` or `s3://bucket/train`."
    )
    shard_size: int | str | None = _option(
        "Makes a folder pack with shards of about this size: bytes, or text such as `64MB`. Default: 128MB."
    )

    select: Annotated[list[str] | None, Listed] = _option("Pack only these columns of a table, array file or pack.")
    columns: dict[str, CellKind] | None = _option(
        "What cells mean, as column: image, mask, audio, npy, bytes, boxes, class, classes, text or float."
    )
    attrs: Annotated[list[str] | None, Listed] = _option(
        "For a folder of HDF5 files: attributes to make columns of, as `name` or `dataset/name`."
    )
    root: PathText | None = _option("The folder where a table's paths start, if not the table's own.")
    key: str | None = _option("The column that identifies a row, for `diff`, `seed` and `split`. A folder's is `path`.")
    header: bool | None = _option("Whether a CSV file has a line of column names, where that cannot be told.")
    classes: list[str] | dict[str, list[str]] | PathText | None = _option(
        "Fixes the class numbers: a list, a text file, another pack, or {column: list}."
    )

    size: PositiveInt | None = _option("Resize each image's shorter side to this, and crop the centre.")
    max_size: PositiveInt | None = _option("Shrink images whose shorter side is larger. They keep their shape.")
    mode: Literal["RGB", "RGBA", "L", "native"] = _option("Image channels: RGB, RGBA, L (gray) or native.", "RGB")
    depth: Literal[8, 16] | None = _option("Scale images to 8 or 16 bits. Needed where some have more than 8.")
    decode: bool = _option("Store decoded images and audio instead of the files' own bytes.", False)
    sample_rate: PositiveInt | None = _option("Resample audio to this rate.")
    mono: bool = _option("Mix audio down to one channel.", False)

    transform: str | None = _option("A function or class, as `file.py:name` or `module:name`, applied to each row.")
    batch_transform: str | None = _option("Like `transform`, but it takes and returns columns.")
    transform_args: dict[str, Any] | None = _option("Keyword arguments for the transforms.")
    batch_size: PositiveInt = _option("Rows in each call of `batch_transform`.", 32)
    devices: Annotated[list[str] | None, Listed] = _option("Run `batch_transform` in one process for each of these.")
    tokenizer: PathText | None = _option("A Hugging Face tokenizer's name or file. Turns text into `tokens`.")
    text_column: str | None = _option("The column to tokenize, if it is not `text` or the only text column.")
    end_token: str | None = _option("A token to add at the end of each text.")
    chat: str | None = _option(
        "A column of conversations. The tokenizer's chat template makes them `input_ids` and `labels`."
    )
    split: dict[str, Annotated[float, Field(gt=0, le=1)] | list[str]] | None = _option(
        "Splits, as name: share of the rows, or name: [values of `split_by`]. The rest is `train`."
    )
    split_by: str | None = _option("Rows with the same value in this column get the same split.")
    seed: NonNegativeInt | None = _option("Seeds each row's random numbers from this and the row's key.")
    unique: str | None = _option("Keep only the first of the rows that have equal values in this column.")
    exclude: PathText | None = _option(
        "Rows to drop: a .txt file of keys, or a table or pack, which is matched on the `unique` column or the key."
    )
    checks: Annotated[list[str | dict[str, Any]] | None, BeforeValidator(_as_checks)] = _option(
        "What must hold before publishing: no_nans, no_missing, min_rows, min_class_share, range, or `file.py:name`."
    )
    max_errors: Annotated[float, Field(ge=0)] = _option("Bad rows to skip: a count, or a share below 1.", 0)

    compression: Annotated[Literal["zstd", "lz4", "gzip"] | None, Lower] = _option("zstd, lz4 or gzip.")
    dtypes: dict[str, str] | None = _option("Store these columns in another dtype, as column: dtype.")
    skip_scan: bool = _option("The first rows fix all shapes and dtypes, and any later difference is an error.", False)
    layout: Annotated[Literal["ragged", "padded"], Lower] = _option("`padded` is torchwrench's layout.", "ragged")
    shape_suffix: str = _option("Padded layout: the suffix of the columns that hold shapes.", "__shape", min_length=1)
    encoding: str = _option("The encoding of CSV and text sources, and of text in the padded layout.", "utf-8")
    store_str_as_vlen: bool = _option("Padded layout: store text as variable-length strings.", False)
    file_kwds: dict[str, Any] | None = _option("Arguments for `h5py.File`.")
    col_kwds: dict[str, Any] | None = _option("Arguments for h5py's `create_dataset`, for all columns or by name.")
    user_attrs: Any = _option("Anything to keep with the data.")

    exists: Annotated[Literal["update", "overwrite", "skip", "error"], Lower] = _option(
        "If the output exists: update (a pack of the same source only), overwrite, skip or error.", "update"
    )
    resume: bool = _option("Carry on from an interrupted run, although the source has no fingerprints.", False)
    dry_run: bool = _option("Say what would be done, and why, and write nothing.", False)
    depends_on: Annotated[list[PathText] | None, Listed] = _option(
        "Files or folders that native code reads for a transform."
    )
    keep: NonNegativeInt | str | None = _option(
        "Earlier versions to keep after an update: a count, or an age such as `30d`. "
        "Default: 2, and for a folder pack also all of the last 14 days."
    )
    max_shrink: float = _option("Stop an update that would lose more than this share of the rows.", 0.2, ge=0, le=1)

    num_workers: NonNegativeInt | Literal["auto"] = _option("Worker processes; 0 for none.", "auto")
    cluster: str | None = _option("A Dask scheduler's address, or `local`.")
    schedule: str | None = _option("For `serve`: a cron line, or an interval such as `30m`, `6h` or `1d`.")
    verify_schedule: str | None = _option("For `serve`: when to verify the published file, written like `schedule`.")
    timezone: str = _option("The time zone of the schedules.", "UTC")
    notify: str | None = _option("A Prefect notification block for failures, as `slack-webhook/name`.")
    samples: bool = _option("Show a few rows in a run's report in Prefect. Turn it off for private data.", True)
    expect_commit: str | None = _option("Fail unless the recipe's checkout is at this git commit.", min_length=7)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = {}
        for name, value in given.items():
            option = str(name).strip().lower().replace("-", "_")
            if option not in cls.model_fields:
                raise RecipeError(f"unknown option {name!r}.{suggest(option, list(cls.model_fields))}")
            field, is_text = cls.model_fields[option], isinstance(value, str)
            if (is_text and value == UNSET) or (value is None and field.default is not None):
                continue
            is_typed_mapping = is_text and kinds_of(field.annotation) == {dict, type(None)}
            known[option] = from_text(option, {dict}, value) if is_typed_mapping else value
        return known

    @field_validator("mode", mode="before")
    @classmethod
    def _spell_mode(cls, mode: Any) -> Any:
        return {"rgb": "RGB", "rgba": "RGBA", "l": "L", "gray": "L", "grey": "L"}.get(str(mode).lower(), _lower(mode))

    @field_validator("depth", mode="before")
    @classmethod
    def _read_depth(cls, depth: Any) -> Any:
        return int(depth) if isinstance(depth, str) else depth

    @field_validator("max_errors", "max_shrink", mode="before")
    @classmethod
    def _read_percent(cls, share: Any) -> Any:
        if isinstance(share, str) and share.strip().endswith("%"):
            return min(float(share.strip()[:-1]) / 100, 1 - 1e-12)  # 1 would mean one row
        return share

    @field_validator("shard_size", mode="before")
    @classmethod
    def _check_size(cls, size: Any) -> Any:
        text = str(size).strip()
        if size is not None and not (re.fullmatch(r"[0-9]*\.?[0-9]+ ?([kmgt]i?b?|b)?", text, re.I) and in_bytes(text)):
            raise ValueError("it takes a number of bytes, or a size such as 128MB")
        if text.replace(".", "").isdecimal() and float(text) < 1000:
            raise ValueError(f"it counts bytes, so give so small a size its unit, as in {text}MB")
        return size if size is None or type(size) is int else text

    @property
    def shard_bytes(self) -> int | None:
        return None if self.shard_size is None else in_bytes(str(self.shard_size))

    @field_validator("keep", mode="before")
    @classmethod
    def _read_keep(cls, keep: Any) -> Any:
        if not isinstance(keep, str) or keep.strip().isdecimal():
            if keep is None or (isinstance(keep, str | Integral) and int(keep) >= 0):
                return keep if keep is None else int(keep)
        elif re.fullmatch(r"[0-9. ]+[mM]", keep.strip()):
            raise ValueError("m could be minutes or months, so write an age such as 90min, 30d or 26w")
        elif keep.strip()[-1:].isalpha() and parse_duration(keep) is not None:
            return keep
        raise ValueError("it takes a number of versions, or an age such as 12h, 30d or 8w")

    def retention(self, is_folder: bool) -> Keep:
        if self.keep is None:
            return Keep(2, 14 * _SECONDS["d"] * is_folder)
        return Keep(self.keep) if isinstance(self.keep, int) else Keep(0, parse_duration(self.keep) or 0)

    @field_validator("source", "root", "output", "exclude")
    @classmethod
    def _refuse_secrets(cls, path: str | None) -> str | None:
        refuse_secret_in(path or "")
        return path

    @field_validator("arrays")
    @classmethod
    def _refuse_secrets_in_arrays(cls, arrays: dict[str, str] | None) -> dict[str, str] | None:
        for path in (arrays or {}).values():
            refuse_secret_in(path)
        return arrays

    @field_validator("split")
    @classmethod
    def _check_shares(cls, split: dict[str, Any] | None) -> dict[str, Any] | None:
        given = (split or {}).values()
        listed = [value for values in given if isinstance(values, list) for value in set(values)]
        if sum(share for share in given if isinstance(share, float)) > 1 + 1e-9:
            raise ValueError("the shares add up to more than 1")
        if len(set(listed)) < len(listed):
            raise ValueError("a value can be listed in one split only")
        return split

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError as error:
            raise ValueError(str(error)) from None
        return encoding

    @field_serializer("transform_args", "user_attrs", when_used="json")
    def _hide_secrets(self, value: Any) -> Any:
        """Prefect stores a run's parameters as JSON, and shows them to everyone who can see the run."""
        if isinstance(value, list | tuple):
            return list(map(self._hide_secrets, value))
        if not isinstance(value, Mapping):
            return value
        return {k: MASK if SECRET_NAME.search(str(k)) else self._hide_secrets(v) for k, v in value.items()}

    @classmethod
    def of(cls, options: Mapping[str, Any], where: str = "") -> Recipe:
        """Like `Recipe(**options)`, with a short message for each mistake."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            mistakes: dict[Any, str] = {}
            for found in error.errors():
                message = found["msg"].removeprefix("Value error, ")
                name = found["loc"][0] if found["loc"] else None
                given = (
                    "" if "://" in str(found["input"]) else f", not {found['input']!r:.80}"
                )  # it may hold a password
                mistakes.setdefault(name, f"{name}: {message}{given}." if name else message)
            raise RecipeError(f"{where}{' '.join(mistakes.values())}") from None

    def given(self) -> dict[str, Any]:
        """The options that were set, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def resolved(self) -> Recipe:
        """Reads `file`, and makes every path absolute. With a file, all of them start at its folder."""
        options, folder, where = self.given(), Path.cwd(), ""
        if self.file is not None:
            path = Path(self.file).expanduser().absolute()
            folder, where = path.parent, f"{self.file}: "
            options = {**Recipe.of(read_recipe_file(path), where).given(), **options, "file": str(path)}
        recipe = Recipe.of(anchor_paths(options, folder), where)
        if recipe.output is None:
            raise RecipeError(f"{where}there is no output. Name the file to write, as in `output: train.h5`.")
        if not recipe.split_by and any(isinstance(given, list) for given in (recipe.split or {}).values()):
            raise RecipeError(f"{where}`split` lists values, so `split_by` must name their column.")
        return recipe


def suggest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1, 0.5)
    return f" Did you mean {close[0]!r}?" if close else f" Known: {', '.join(known[:60])}."


def is_yolo_yaml(head: bytes) -> bool:
    """A `data.yaml` is a source, and no recipe has these keys."""
    return all(re.search(rb"(?m)^(\xef\xbb\xbf)?(%b)\s*:" % key, head) for key in (b"names", b"train|val"))


def is_recipe_file(path: str) -> bool:
    """By its name, if it does not exist."""
    if not path.lower().endswith((".yaml", ".yml")) or is_url(path):
        return False
    return not (os.path.isfile(path) and is_yolo_yaml(Path(path).read_bytes()))


def is_code(text: str) -> bool:
    """Whether `text` reads as `file.py:name` or `module:name`."""
    return bool(re.fullmatch(r"(?s:.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*", text)) and not os.path.exists(text)


def anchor_paths(options: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def anchor(path: str) -> str:
        refuse_url(path)
        is_module = is_code(path) and not path.rpartition(":")[0].endswith(".py")
        return path if is_module else os.path.abspath(folder / os.path.expanduser(path))

    anchored = dict(options)
    for name in ("source", "output", "root", "classes", "transform", "batch_transform", "exclude"):
        if isinstance(path := anchored.get(name), str):
            is_allowed = {
                "source": is_url,
                "root": is_bucket_url,
                "output": is_bucket_url,
                "exclude": is_bucket_url,
            }.get(name)
            is_remote = is_allowed and is_allowed(path) and not is_code(path)
            anchored[name] = path.rstrip("/") if is_remote else anchor(path)
    if str(options.get("output")).endswith("/"):  # which asks for a folder pack
        anchored["output"] = os.path.join(anchored["output"], "")
    if anchored.get("tokenizer") and os.path.exists(anchor(anchored["tokenizer"])):
        anchored["tokenizer"] = anchor(anchored["tokenizer"])
    if anchored.get("arrays"):
        anchored["arrays"] = {name: path if is_url(path) else anchor(path) for name, path in anchored["arrays"].items()}
    if anchored.get("checks"):
        anchored["checks"] = [anchor(check) if isinstance(check, str) else check for check in anchored["checks"]]
    if anchored.get("depends_on"):
        anchored["depends_on"] = list(map(anchor, anchored["depends_on"]))
    return anchored


def read_recipe_file(path: Path) -> Mapping[str, Any]:
    if path.stat().st_size > _MOST_RECIPE_BYTES:
        raise RecipeError(f"{path} is too large for a recipe: the limit is {_MOST_RECIPE_BYTES >> 20} MiB.")
    options = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(options, dict):
        raise RecipeError(f"{path} is not a recipe. It needs lines such as `source: photos` and `output: train.h5`.")
    return options
