"""For torchrun: several commands in one start, with a record of what each rank did."""

import json
import os
import sys
from pathlib import Path

import monai.bundle
import torch

from hybridseg.errors import find_user_error
from hybridseg.training.trainer import Trainer
from hybridseg.transforms.load import LoadCased
from shortcuts import install_shortcuts

if __name__ == "__main__":
    install_shortcuts()
    directory, records, record = Path(sys.argv[1]), [], {}
    step, load = Trainer._iteration, LoadCased.__call__

    def record_step(trainer, engine, batch):
        record["batches"].append(float(batch["image"].sum()))
        record["weights"] = trainer.network.state_dict()
        return step(trainer, engine, batch)

    def record_load(transform, case):
        record["loaded"].append(case["id"])
        return load(transform, case)

    Trainer._iteration, LoadCased.__call__ = record_step, record_load
    for flags in json.loads((directory / "commands.json").read_text()):
        records.append(record := {"batches": [], "loaded": []})
        try:
            monai.bundle.run(**flags)
        except RuntimeError as error:
            if not find_user_error(error):
                raise
            record["error"] = str(find_user_error(error))
    torch.save(records, directory / f"rank{os.environ['RANK']}.pt")
