"""Recognising a model whose weights cannot be hashed, such as a server's, by its answers.

A name does not say which checkpoint is being served. So a few reference requests are stored with
their answers, and are sent again before anything stored under that name is reused.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from lm_eval.api.model import LM

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.requests import quote, quote_first_use, respond
from lm_eval_icl_select.core.identity import ModelIdentity, ReferenceAnswers, ReferenceRequest
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.selection import reference_requests
from lm_eval_icl_select.storage.run_log import read_log
from lm_eval_icl_select.storage.store import Store

# The largest mean distance between answers of one model. For log-likelihoods it is in nats. For
# texts it is the fraction that differ, and is under 1 in 48.
_TOLERANCE = 0.02
# A log's answers were given under full load, where batching rounds differently.
_TOLERANCE_FOR_LOGS = 0.13
_SAMPLES_WHEN_IN_DOUBT, _NOISE_FACTOR = 3, 3
_UNSTORED = "new"

Answers = list[float | str]


def hides_weights(lm: LM, named: ModelIdentity) -> bool:
    """Return whether only its answers can tell the model from others of the same name."""
    return lm is not None and not (named.has_weight_hash and backend_info(lm).runs_named_weights)


def evaluated_identity(builder: PromptBuilder, named: ModelIdentity, store: Store) -> ModelIdentity:
    """Return the identity under which to look for score files.

    The model is sent requests only if a stored file may belong to it.
    """
    if not hides_weights(builder.lm, named):
        return named
    files = store.score_files(builder.task.name, named)
    if not any(file.scores.identity.may_be_same_as(named) for file in files):
        return named
    stored = ModelRecogniser([builder], named, store).stored_identity()
    return stored or named.with_answers(_UNSTORED)


class ModelRecogniser:
    """A matcher of one loaded model against the stored models that have the same name.

    Args:
        builders: The model's prompt builder for each task of the command.
        named: The model's identity as far as its name and files give it.
        store: The folder of score files and run logs.
    """

    def __init__(self, builders: list[PromptBuilder], named: ModelIdentity, store: Store) -> None:
        self._task_names = [builder.task.name for builder in builders]
        self._lm, self._named, self._store = builders[0].lm, named, store
        self._answers: dict[str, list[Answers]] = {}
        self._builders: dict[str, PromptBuilder] = {}
        self._requests: dict[str, list[ReferenceRequest]] = {}
        errors, by_template = [], {builder.task.template.name: builder for builder in builders}
        for template, builder in by_template.items():
            try:
                self._requests[template] = reference_requests.requests_for(builder)
                self._builders[template] = builder
            except IclSelectError as error:  # That task fails by itself, and the others go on.
                errors.append(error)
        if not self._builders:
            raise errors[0]

    def quotes(self) -> dict[str, Usage]:
        """Return the expected usage of sending each template's reference requests once."""
        quotes: dict[str, Usage] = {}
        for template, requests in self._requests.items():
            prompts = reference_requests.as_prompts(self._builders[template], requests)
            usage = quote(self._lm, [request for (request,) in prompts])
            if not quotes and isinstance(requests[0].argument, str):
                usage += quote_first_use(self._lm)
            quotes[template] = usage
        return quotes

    def stored_identity(self) -> ModelIdentity | None:
        """Return the stored model that answers as this one does, if there is one."""
        candidates = self._candidates()
        unchecked = []
        for identity, references in candidates.items():
            verdict = self._verdict(identity, references)
            if verdict:
                logger.info("%s answers as the stored model of that name did.", self._named)
                return identity
            if verdict is None:
                unchecked.append(identity)
        if candidates and not unchecked:
            logger.info("%s differs from the stored model of that name.", self._named)
        return next(iter(unchecked), None)

    def new_identity(self) -> ModelIdentity:
        """Return an identity that holds a hash of this model's answers."""
        requests = self._fresh_requests(next(iter(self._builders)))
        # Only text answers need the address. Otherwise a moved server keeps its identity.
        address = self._address if isinstance(requests[0].answer, str) else None
        return self._named.with_answers(digest([[request.answer for request in requests], address]))

    def assumed_identity(self) -> ModelIdentity:
        """Return the stored model at this address, or else a new one, without any request."""
        for identity, references in self._candidates().items():
            if all(reference.address == self._address for reference in references):
                return identity
        return self._named.with_answers(_UNSTORED)

    def reference(self, template: str, identity: ModelIdentity) -> ReferenceAnswers:
        """Return this model's answers to the template's reference requests, for storing."""
        fresh, address = self._fresh_requests(template), self._address
        return ReferenceAnswers(model=identity, template=template, address=address, requests=fresh)

    def agrees_with(self, reference: ReferenceAnswers) -> bool | None:
        """Return whether the model gives the stored answers, or None if it cannot be asked."""
        is_same_address = reference.address == self._address
        is_our_task = reference.template in self._builders
        template = reference.template if is_our_task else next(iter(self._builders))
        if _kind(reference.requests[0]) != _kind(self._requests[template][0]):
            return None if is_same_address else False
        # Two checkpoints often write the same few labels, so texts alone cannot show a move.
        if isinstance(reference.requests[0].answer, str) and not is_same_address:
            return False
        if not (requests := self.sendable_requests(reference)):
            return None
        try:
            return self._agrees(self._builders[template], requests, _TOLERANCE)
        except Exception:
            if is_our_task or backend_info(self._lm).is_server:
                raise
            return None  # A user's class may need the rows of that other task.

    def sendable_requests(self, reference: ReferenceAnswers) -> list[ReferenceRequest]:
        """Return the stored requests that can still be sent.

        A user's `LM` class receives each request's row, so a request whose row changed is dropped.
        """
        if backend_info(self._lm).is_server or reference.template not in self._builders:
            return reference.requests
        rows = reference_requests.rows_of(self._builders[reference.template], reference.requests)
        return [request for request, row in zip(reference.requests, rows, strict=True) if row]

    @property
    def _address(self) -> str | None:
        """A hash of the server's URL, or None if the model is not on a server."""
        if not backend_info(self._lm).is_server:
            return None
        # The path may hold a key, but may also be all that tells two deployments apart.
        url = urlsplit(str(self._lm.base_url))
        return digest([url.netloc.rpartition("@")[2], url.path.rstrip("/")])

    def _candidates(self) -> dict[ModelIdentity, list[ReferenceAnswers]]:
        """Return the stored models of this name with their references, our tasks' first."""
        score_files = [
            file.scores
            for task_name in self._task_names
            for file in self._store.score_files(task_name, self._named, skip_damaged=True)
        ]
        references = self._store.references(self._named)
        references += [scores.reference for scores in score_files if scores.reference]
        candidates: dict[ModelIdentity, list[ReferenceAnswers]] = {}
        references.sort(key=lambda reference: reference.template not in self._builders)
        for reference in references:
            if reference.model.with_answers(None) == self._named:
                candidates.setdefault(reference.model, []).append(reference)
        is_in_score_file = any(scores.identity == self._named for scores in score_files)
        if self._store.has_files_of(self._named) or is_in_score_file:
            candidates.setdefault(self._named.with_answers(""), [])
        return candidates

    def _verdict(self, identity: ModelIdentity, references: list[ReferenceAnswers]) -> bool | None:
        """Return whether this is the stored model, or None if nothing stored can tell."""
        verdicts = [self.agrees_with(reference) for reference in references[:1]]
        if not identity.weights.answers:
            # Logs with no reference beside them are checked against their own first answers.
            for template in self._builders.keys() - {
                reference.template for reference in references
            }:
                builder = self._builders[template]
                if requests := self._logged_requests(builder):
                    verdicts.append(self._agrees(builder, requests, _TOLERANCE_FOR_LOGS))
        known = [verdict for verdict in verdicts if verdict is not None]
        return all(known) if known else None

    def _logged_requests(self, builder: PromptBuilder) -> list[ReferenceRequest] | None:
        for path in self._store.logs_of(self._named, builder.task.template.name):
            with suppress(IclSelectError, KeyError), read_log(path) as log:
                if log and (requests := reference_requests.requests_in(log, builder)):
                    return requests
        return None

    def _agrees(
        self, builder: PromptBuilder, requests: Sequence[ReferenceRequest], tolerance: float
    ) -> bool:
        """Return whether the answers match the stored ones, allowing for the model's own noise."""
        stored = [request.answer for request in requests]
        if _distance(stored, self._samples(builder, requests, 1)[0]) <= tolerance:
            return True
        samples = self._samples(builder, requests, _SAMPLES_WHEN_IN_DOUBT)
        noise = fmean(_distance(first, second) for first, second in combinations(samples, 2))
        distance = fmean(_distance(stored, sample) for sample in samples)
        return distance <= tolerance + _NOISE_FACTOR * noise

    def _fresh_requests(self, template: str) -> list[ReferenceRequest]:
        builder, requests = self._builders[template], self._requests[template]
        pairs = zip(requests, self._samples(builder, requests, 1)[0], strict=True)
        return [request.model_copy(update={"answer": answer}) for request, answer in pairs]

    def _samples(
        self, builder: PromptBuilder, requests: Sequence[ReferenceRequest], times: int
    ) -> list[Answers]:
        """Return `times` sets of answers. They are cached, as candidates share their requests."""
        key = digest([request.model_dump(exclude={"answer"}) for request in requests])
        samples = self._answers.setdefault(key, [])
        while len(samples) < times:
            responses = respond(self._lm, reference_requests.as_prompts(builder, requests))
            samples.append([reference_requests.first_answer(response[0]) for response in responses])
        return samples[:times]


def _kind(request: ReferenceRequest) -> tuple[bool, bool]:
    """Return whether a request is a chat and is a log-likelihood. A backend may take one kind."""
    return request.is_json_chat, isinstance(request.argument, str)


def _distance(first: Sequence[Any], second: Sequence[Any]) -> float:
    """Return the fraction of texts that differ, or the mean gap between log-likelihoods."""
    pairs = zip(first, second, strict=False)
    return fmean(old != new if isinstance(old, str) else abs(old - new) for old, new in pairs)
