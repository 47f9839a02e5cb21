"""Which stored files are still needed. Where the files cannot tell, a file counts as needed.

`replaces` restates the rule of selection/lookup.py and selection/mismatch.py, from the files alone.
A new condition there needs one here too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from lm_eval_icl_select.errors import StorageError
from lm_eval_icl_select.storage.inventory import ScoreRecord, Status, StoredFile
from lm_eval_icl_select.storage.run_log import read_log

_Verdict = tuple[Status, str]
_FIXED_VERDICTS: dict[str, _Verdict] = {
    "result": ("needed", "it is on the leaderboard"),
    "study": ("needed", "it is in the report"),
    "flags": ("needed", "printed commands are built from it"),
    "answers": ("needed", "it identifies the model"),
    "embeddings": ("cache", "it saves encoding the texts again"),
}


def assign_status(files: Sequence[StoredFile]) -> None:
    """Set the `status` and `reason` of each readable file, given that only `files` are stored."""
    # An unreadable file may need any of its model's files.
    in_doubt = {
        file.model_hash
        for file in files
        if file.status == "unreadable"
        and file.kind in ("scores", "result", "study")
        and file.model_hash
    }
    by_kind: dict[str, list[StoredFile]] = defaultdict(list)
    for file in files:
        if file.status == "not ours":
            file.reason = file.protected or ""
        elif file.status != "unreadable":
            by_kind[file.kind].append(file)

    def assign(verdicts: dict[StoredFile, _Verdict]) -> None:
        for file, (status, reason) in verdicts.items():
            if status in ("replaced", "unfinished") and file.protected:
                status, reason = "needed", file.protected
            elif status in ("replaced", "unfinished") and file.model_hash in in_doubt:
                status, reason = "needed", "an unreadable file of this model may need it"
            file.status, file.reason = status, reason

    assign(_score_verdicts(by_kind["scores"], by_kind["result"] + by_kind["study"]))
    assign(_log_verdicts(by_kind["log"], files))
    for kind, verdict in _FIXED_VERDICTS.items():
        assign(dict.fromkeys(by_kind[kind], verdict))


def replaces(newer: ScoreRecord, older: ScoreRecord) -> bool:
    """Whether `lm_eval` prefers `newer` in every evaluation of their task that `older` suits."""
    ours, theirs = newer.scores, older.scores
    new, old = ours.made, theirs.made
    settings = {"gen_kwargs", "model_settings", "helpers", "set_aside", "members", "chose_k"}
    same_config = new.task_config is not None and new.task_config == old.task_config
    return (
        ours.precedence > theirs.precedence
        and ours.is_usable
        and ours.num_fewshot == theirs.num_fewshot
        and (not new.chose_k or str(ours.strategy) == str(theirs.strategy))
        and ours.identity.same_as(theirs.identity)
        and (not new.runs or (bool(old.runs) and ours.prompt_format == theirs.prompt_format))
        and new.model_dump(include=settings) == old.model_dump(include=settings)
        # Only a group's overrides keep files of different task settings apart.
        and (same_config or new.part_of is old.part_of is None)
        # With equal task settings, the objectives differ only in --metric, which lm_eval ignores.
        and (same_config or new.objective == old.objective)
        and _tokenises_alike(newer, older)
    )


def _tokenises_alike(newer: ScoreRecord, older: ScoreRecord) -> bool:
    new, old = newer.scores.made.tokenisation, older.scores.made.tokenisation
    if new is None or old is None:
        return new is None
    if new.bos_tokens != old.bos_tokens:
        return False
    # `texts` is a hash of a pool's tokens, so it says nothing about another pool.
    if new.texts == old.texts or newer.pool_hash == older.pool_hash:
        return new.texts == old.texts
    return new.probe is not None and new.probe == old.probe


def _score_verdicts(
    files: Sequence[StoredFile], results_and_studies: Sequence[StoredFile]
) -> dict[StoredFile, _Verdict]:
    tested = {hash for file in results_and_studies for hash in file.tested}
    by_task: dict[object, dict[StoredFile, ScoreRecord]] = defaultdict(dict)
    for file in files:
        if file.record:
            by_task[file.model_hash, file.task, file.num_fewshot][file] = file.record
    verdicts: dict[StoredFile, _Verdict] = {}
    for records in by_task.values():
        for file, record in records.items():
            made = record.scores.made
            newer = [
                other.scores
                for other in records.values()
                if other is not record and replaces(other, record)
            ]
            if not newer:
                verdicts[file] = "in use", "lm_eval takes it"
            elif record.selection_hash in tested:
                verdicts[file] = "needed", "a result or a study used it"
            elif all(other.made.metric != made.metric for other in newer):
                verdicts[file] = "needed", "the report shows it for its metric"
            elif not record.scores.is_chosen:
                verdicts[file] = "unfinished", "compare made it, and stopped before testing it"
            elif not made.complete and not any(other.made.runs == made.runs for other in newer):
                verdicts[file] = "unfinished", "its run was stopped early, and can be resumed"
            else:
                verdicts[file] = "replaced", "lm_eval takes another file"
    return verdicts


def _log_verdicts(
    logs: Sequence[StoredFile], files: Sequence[StoredFile]
) -> dict[StoredFile, _Verdict]:
    scores_by_run: dict[str, list[StoredFile]] = defaultdict(list)
    stored_hashes, warm_started = set(), set()
    for file in files:
        if file.record:
            stored_hashes.add(file.record.selection_hash)
            for run in file.runs:
                scores_by_run[run].append(file)
            if file.record.scores.made.warm_start and file.status != "replaced":
                warm_started.add(file.chapter)
    # A study writes no score file for what it scores, so nothing names those logs.
    studied = {
        file.chapter
        for file in files
        if file.kind == "study" and not (file.tested and file.tested <= stored_hashes)
    }

    def verdict(log: StoredFile) -> _Verdict:
        users = scores_by_run[log.runs[0]]
        statuses = {file.status for file in users}
        if "in use" in statuses:
            return "in use", "it is behind a score file in use"
        if statuses - {"unfinished", "replaced"}:
            return "needed", "it is behind a score file that is kept"
        if log.run_kind == "prompts":
            return "needed", "it holds test answers"
        if log.run_kind == "subsets" and log.chapter in warm_started:
            return "needed", "a search may have started from it"
        if log.chapter in studied:
            return "needed", "a study may have used it"
        if not users:
            return "unfinished", "no score file or result was made from it"
        if "unfinished" in statuses or all(_goes_beyond(log, file) for file in users):
            return "unfinished", "its run was stopped early, and can be resumed"
        return "replaced", "it is behind replaced score files only"

    return {log: verdict(log) for log in logs}


def _goes_beyond(log: StoredFile, scores: StoredFile) -> bool:
    """Whether the log may have been extended since the score file was made from it."""
    if log.run_kind == "subsets" and scores.subsets:
        with suppress(StorageError), read_log(log.path) as opened:
            return opened is not None and len(opened) > scores.subsets
        return True
    return log.modified > scores.modified
