"""The prompt file: the JSON that `export --format prompt` writes and `load_prompt` reads."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, JsonValue, NonNegativeInt, model_validator

from lm_eval_icl_select._util.files import read_model
from lm_eval_icl_select.application.templates import compiled

FORMAT = 1
RetrievalMethod = Literal["bm25", "coverage", "knn", "dpp"]


class Shot(BaseModel, frozen=True, extra="forbid"):
    """A rendered example. As plain text, it is question + delimiter + answer + ending."""

    id: str
    question: str
    delimiter: str = " "
    answer: str | None
    ending: str = "\n\n"
    input: str = ""
    """In a retrieval pool, the text that queries are compared with."""
    choices: list[str] | None = None
    """In a retrieval pool, the row's choices, unless they are the template's one list."""


class Template(BaseModel, frozen=True, extra="forbid"):
    """How a new row is shown. As in lm-eval, a template is a variable's name or Jinja text."""

    columns: dict[str, str]
    """The row's column for each variable."""
    cleans_cells: bool = False
    """Whether rows are read as `init` reads a file: loose column names, and trimmed text."""
    line_breaks: list[Literal["\r\n", "\r"]] = []
    """The line breaks that the reader of that file turns into a line feed."""
    system_instruction: str = ""
    description: str = ""
    doc_to_text: str
    doc_to_choice: list[str] | str | None = None
    gen_prefix: str = ""
    target_delimiter: str
    fewshot_delimiter: str
    choice_delimiter: str = ""
    """What comes before each choice in the continuation that is scored."""

    @model_validator(mode="after")
    def _compiles(self) -> Template:
        for template in (self.description, self.doc_to_text, self.doc_to_choice, self.gen_prefix):
            try:
                if isinstance(template, str) and template not in self.columns:
                    compiled(template)
            except Exception as error:  # Jinja, and then Python's own compiler.
                raise ValueError(f"a template does not compile: {error}") from None
        return self


class Chat(BaseModel, frozen=True, extra="forbid"):
    """The chat format that the prompt was evaluated in."""

    is_multiturn: bool
    has_system_role: bool
    """False if the chat template takes no system message, so that lm-eval left it out."""
    template_hash: str
    template_args: dict[str, JsonValue] = {}


class Window(BaseModel, frozen=True, extra="forbid"):
    """The model's context window, and how the test prompts fitted it."""

    max_tokens: int
    """The most tokens of a prompt with its longest continuation, not counting special tokens."""
    shortened_test_prompts: NonNegativeInt
    longest_test_prompt: NonNegativeInt
    """In bytes of plain text."""


class StoredEncoder(BaseModel, frozen=True, extra="forbid"):
    """The encoder of a retrieval pool, and the pool's embeddings."""

    name: Annotated[str, Field(min_length=1)]
    """Its repository on the Hub, or the last part of its folder's path."""
    is_folder: bool
    version: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    """Its commit on the Hub, or the hash of its folder."""
    dimensions: Annotated[int, Field(gt=0)]
    embeddings: Annotated[str, Field(repr=False)]
    """Little-endian float16 with shape [pool, dimensions], in Base64."""


class Retrieval(BaseModel, frozen=True, extra="forbid"):
    """How each row gets examples of its own, after the fixed ones."""

    method: RetrievalMethod
    count: Annotated[int, Field(gt=0)]
    pool: Annotated[list[Shot], Field(min_length=1)]
    encoder: StoredEncoder | None = None

    @model_validator(mode="after")
    def _has_its_embeddings(self) -> Retrieval:
        encoder = self.encoder
        if (encoder is None) == (self.method in ("knn", "dpp")):
            raise ValueError("knn and dpp have an encoder, and the other methods have none")
        size = len(base64.b64decode(encoder.embeddings, validate=True)) if encoder else 0
        if encoder and size != 2 * encoder.dimensions * len(self.pool):
            raise ValueError("there must be one embedding for each example of the pool")
        return self


class Calibration(BaseModel, frozen=True, extra="forbid"):
    """The method of calibration, and the fields of its `Calibrator`."""

    method: Literal["contextual", "batch", "fitted"]
    log_bias: list[FiniteFloat]
    weights: list[list[FiniteFloat]] | None = None


class PromptFile(BaseModel, frozen=True, extra="forbid"):
    """All that an application needs in order to prompt a model as it was evaluated."""

    kind: Literal["icl-select prompt"]
    format: Literal[1]
    task: str
    model: str | None = None
    output_type: Literal["multiple_choice", "loglikelihood", "generate_until"]
    labels: list[str] | None = None
    """The name of each choice, if all rows have the same choices."""
    generation_kwargs: dict[str, JsonValue] = {}
    stop: list[str] = []
    template: Template
    chat: Chat | None = None
    window: Window | None = None
    """None if the export had no model, or its backend cannot count tokens."""
    calibration: Calibration | None = None
    examples: list[Shot]
    """The examples that start every prompt, in order."""
    retrieval: Retrieval | None = None

    @model_validator(mode="after")
    def _sizes_agree(self) -> PromptFile:
        choices, calibration = self.template.doc_to_choice, self.calibration
        if self.output_type == "multiple_choice" and not choices:
            raise ValueError("a multiple-choice task needs doc_to_choice")
        sizes = {len(choices)} if self.labels is not None and isinstance(choices, list) else set()
        if calibration:
            sizes.add(len(calibration.log_bias))
        if calibration and calibration.weights is not None:
            sizes |= {len(calibration.weights), *map(len, calibration.weights)}
        if sizes - {len(self.labels) if self.labels else None}:
            raise ValueError("the labels, the choices and the calibration differ in size")
        return self

    def to_json(self) -> str:
        """Return the file's text. Fields at their defaults are left out, so defaults are fixed."""
        return self.model_dump_json(indent=1, exclude_defaults=True) + "\n"


def read_prompt_file(path: Path) -> PromptFile:
    """Read a prompt file. Raises a `StorageError` if it is missing, damaged or too new."""
    fix = "Write it again with icl-select export --format prompt."
    return read_model(path, PromptFile, FORMAT, "prompt file", fix)
