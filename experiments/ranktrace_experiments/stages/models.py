"""Loading a sentence-transformers model, and encoding a corpus with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from ranktrace._errors import InputError
from ranktrace_evaluation.model_weights import folder_hash, hub_commit
from ranktrace_experiments.stages.base import Count, Keeps, Stage, version_of
from ranktrace_experiments.stages.context import Context

T = TypeVar("T")
_BLOCK = 512


class ModelStage(Stage):
    needs: ClassVar[Mapping[str, str]] = {"sentence_transformers": "dense"}
    libraries: ClassVar[tuple[str, ...]] = ("sentence-transformers",)
    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = Field(default=None, description="A commit of the hub's model, to pin it.")
    device: str | None = Field(default=None, description="Such as cpu, cuda or mps. By default, the best there is.")
    max_length: Count | None = Field(
        default=None, description="Tokens past this are not read. By default, the model's own."
    )
    batch_size: Count | None = Field(default=None, description="By default, small on a CPU and larger on a GPU.")

    @property
    def keeps(self) -> Keeps:
        return "always"

    def check(self, context: Context) -> None:
        if self.model.startswith((".", "/", "~")) and self._folder(context) is None:
            raise InputError(f"there is no folder {self.model}. Give a model's folder, or its name on the hub.")
        super().check(context)

    def identity(self, context: Context) -> object:
        return [super().identity(context), self.weights(context)]

    def weights(self, context: Context) -> object:
        """A folder goes by its contents and a hub's model by its commit, as retraining keeps its name."""
        folder = self._folder(context)
        if folder is None:
            return [self.model, self._commit(context)]
        return context.once(["weights", str(folder)], lambda: folder_hash(folder))

    def loaded(self, context: Context, class_name: str) -> Any:
        def load() -> Any:
            context.progress(f"loading {self.model}", 0, 1)
            import sentence_transformers
            from transformers.utils import logging

            logging.disable_progress_bar()
            place = str(self._folder(context) or self.model)
            model = getattr(sentence_transformers, class_name)(place, revision=self.revision, device=self.device)
            if self.max_length:
                model.max_seq_length = self.max_length
            return model

        return context.once([class_name, self.weights(context), self.device, self.max_length], load)

    def batch(self, model: Any, on_cpu: int) -> int:
        """A batch is padded to its longest text, which on a CPU soon costs more than batching saves."""
        return self.batch_size or (on_cpu if model.device.type == "cpu" else 32)

    def encoded(
        self,
        context: Context,
        prefix: str,
        texts: list[str],
        write: Callable[[list[str], Path], Any],
        read: Callable[[Path], T],
    ) -> Iterator[T]:
        """Block by block, each kept under its own texts, so that an interruption or an edit costs one block."""
        made_by = [self.type, self.weights(context), self.max_length, version_of("sentence-transformers"), prefix]
        for start in range(0, len(texts), _BLOCK):
            context.progress(f"indexing with {self.model}", start, len(texts))
            block = texts[start : start + _BLOCK]
            yield context.cache.index([made_by, block], functools.partial(write, block), read)

    def _commit(self, context: Context) -> str | None:
        # sentence-transformers looks for a bare name among its own models too.
        owners = [""] if "/" in self.model else ["sentence-transformers/", "cross-encoder/", ""]
        commits = (hub_commit(owner + self.model, self.revision) for owner in owners)
        return context.once(["commit", self.model, self.revision], lambda: next(filter(None, commits), self.revision))

    def _folder(self, context: Context) -> Path | None:
        folder = context.folder / Path(self.model).expanduser()
        return folder if folder.is_dir() else None
