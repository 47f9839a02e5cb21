"""Made-up rows with the columns of the Hub's data sets, in folders that stand in for them."""

import yaml

from tests.support.toy import write_rows

_COARSE = ["NUM", "LOC", "HUM", "DESC", "ENTY", "ABBR"]
_CHOICES = ["water", 'it\'s "tea"', "{{sand}}", "7", "ice"]


def _pair(labels, hidden=False):
    def row(name, index):
        # SNLI has rows that its annotators could not agree on.
        label = -1 if hidden and index % 7 == 0 else index % labels
        return {"premise": f"Ferry {name} sailed.", "hypothesis": "It left.", "label": label}

    return row


def _boolq(name, index):
    return {"question": "is it old", "passage": f"Mill {name} stands.", "label": index % 2}


def _wic(name, index):
    return {
        "word": "run",
        "sentence1": f"We run {name}.",
        "sentence2": "A long run.",
        "start1": 3,
        "label": index % 2,
    }


def _wsc(name, index):
    text = f"Ann met {name}. She smiled."
    return {"text": text, "span1_text": "Ann", "span2_text": "She", "label": index % 2}


def _piqa(name, index):
    return {"goal": f"Open {name}", "sol1": _CHOICES[0], "sol2": _CHOICES[1], "label": index % 2}


def _arc(name, index):
    """Three to five choices, whose keys are letters or digits."""
    keys = list("ABCDE" if index % 2 else "12345")[: 3 + index % 3]
    choices = {"text": _CHOICES[: len(keys)], "label": keys}
    return {
        "id": name,
        "question": f"Why {name}?",
        "choices": choices,
        "answerKey": keys[index % 3],
    }


def _hellaswag(name, index):
    return {
        "activity_label": "Baking",
        "ctx": f"Cook {name} pours",
        "endings": _CHOICES[:4],
        "label": str(index % 4),
    }


def _openbookqa(name, index):
    return {
        "id": name,
        "question_stem": f"Kettle {name} boils",
        "choices": {"text": _CHOICES[:4], "label": list("ABCD")},
        "answerKey": " " * (index % 2) + "ABCD"[index % 4],
    }


def _text(labels):
    return lambda name, index: {"text": f"film {name} ran long .", "label": index % labels}


def _trec(name, index):
    return {"text": f"What is {name} ?", "label": 49, "label_coarse_original": _COARSE[index % 6]}


def _dbpedia(name, index):
    return {"label": index % 14, "title": name, "content": f" Hill {name} is high."}


_SHARED = {"train": 560, "validation": 204}
_APART = {"train": 140, "test": 30}
_SETS = {
    "aps/super_glue": {
        "rte": (_pair(2), {"train": 900, "validation": 230}),
        "cb": (_pair(3), {"train": 250, "validation": 56}),
        "boolq": (_boolq, _SHARED),
        "wic": (_wic, _SHARED),
        "wsc.fixed": (_wsc, {"train": 200, "validation": 104}),
    },
    "baber/piqa": {"default": (_piqa, _SHARED)},
    "allenai/ai2_arc": {"ARC-Challenge": (_arc, _SHARED), "ARC-Easy": (_arc, _SHARED)},
    "allenai/openbookqa": {"main": (_openbookqa, _SHARED)},
    "Rowan/hellaswag": {"default": (_hellaswag, _SHARED)},
    "SetFit/sst2": {"default": (_text(2), _APART)},
    "SetFit/TREC-QC": {"default": (_trec, _APART)},
    "fancyzhx/ag_news": {"default": (_text(4), _APART)},
    "fancyzhx/dbpedia_14": {"dbpedia_14": (_dbpedia, _APART)},
    "nyu-mll/glue": {"mnli": (_pair(3), {"train": 140, "validation_matched": 30})},
    "stanfordnlp/snli": {"plain_text": (_pair(3, hidden=True), {"train": 140, "validation": 30})},
}


def write_hub(root):
    for hub_id, configs in _SETS.items():
        card = []
        for config, (make_row, sizes) in configs.items():
            splits = {
                split: [make_row(f"{split[:2]}{index}", index) for index in range(size)]
                for split, size in sizes.items()
            }
            if hub_id == "aps/super_glue":  # Its test labels are hidden.
                splits["test"] = [{**make_row("hidden", 0), "label": -1}]
            for split, rows in splits.items():
                write_rows(root / hub_id / config / f"{split}.jsonl", rows)
            files = [{"split": split, "path": f"{config}/{split}.jsonl"} for split in splits]
            card.append({"config_name": config, "data_files": files})
        (root / hub_id / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")
