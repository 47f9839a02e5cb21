"""A group of three small tasks with one template, and a description and rows of their own."""

from tests.support.plain import Plain
from tests.support.toy import toy_rows, write_rows

MEMBERS = {"bay": 6, "cape": 9, "dune": 12}
"""Each member's number of test rows."""


class Group(Plain):
    def save(self, weight_by_size=True, train=10, **changes):
        """`changes` gives a member's own settings, by its name."""
        for name, size in MEMBERS.items():
            folder = self.root / name
            write_rows(folder / "train.jsonl", toy_rows(f"{name}train", train))
            write_rows(folder / "test.jsonl", toy_rows(f"{name}test", size))
            own = {"task": name, "dataset_path": str(folder), "description": f"On {name}.\n\n"}
            self.write(name, {**self.config, "icl": None, **own, **changes.get(name, {})})
        aggregate = {"metric": "acc", "weight_by_size": weight_by_size}
        self.write(
            "coast", {"group": "coast", "task": [*MEMBERS], "aggregate_metric_list": [aggregate]}
        )

    def spec(self, tasks="coast+search", **flags):
        return super().spec(tasks, **{"pool": None, "dev": None, "subsets": 6, **flags})

    def records(self, lm, task="coast+search", metadata=None, **settings):
        output = self.run(lm, [task], metadata, **settings)
        return {name: config["icl_select"] for name, config in output["configs"].items()}
