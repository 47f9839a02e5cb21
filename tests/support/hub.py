"""Made-up rows with the columns of the Hub's data sets, in folders that stand in for them."""

import yaml

from tests.support.toy import write_rows

_COARSE = ["NUM", "LOC", "HUM", "DESC", "ENTY", "ABBR"]


def _rte(name, index):
    return {
        "premise": f"Ferry {name} sailed.",
        "hypothesis": "It left port.",
        "idx": index,
        "label": index % 2,
    }


def _openbookqa(name, index):
    return {
        "id": name,
        "question_stem": f"Kettle {name} boils",
        "choices": {"text": ["water", 'it\'s "tea"', "{{sand}}", "7"], "label": list("ABCD")},
        "answerKey": " " * (index % 2) + "ABCD"[index % 4],
    }


def _sst2(name, index):
    return {"text": f"film {name} ran long .", "label": index % 2, "label_text": "unused"}


def _trec(name, index):
    return {"text": f"What is {name} ?", "label": 49, "label_coarse_original": _COARSE[index % 6]}


_SETS = {
    "aps/super_glue": ("rte", _rte, {"train": 900, "validation": 230}),
    "allenai/openbookqa": ("main", _openbookqa, {"train": 900, "validation": 230}),
    "SetFit/sst2": ("default", _sst2, {"train": 320, "test": 30}),
    "SetFit/TREC-QC": ("default", _trec, {"train": 320, "test": 30}),
}


def write_hub(root):
    for hub_id, (config, make_row, sizes) in _SETS.items():
        for split, size in sizes.items():
            rows = [make_row(f"{split[:2]}{index}", index) for index in range(size)]
            write_rows(root / hub_id / f"{split}.jsonl", rows)
        files = [{"split": split, "path": f"{split}.jsonl"} for split in sizes]
        card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": files}]})
        (root / hub_id / "README.md").write_text(f"---\n{card}---\n")
