"""Run by test_frameworks.py, alone or under torchrun. It trains in one framework, stops, resumes, and saves what it saw."""

import json
import multiprocessing
import os
import sys
from itertools import islice

import torch
from torch.utils.data import DataLoader

import h5press

RANK = int(os.environ.get("RANK", 0))


def noisy(row):
    return {**row, "noise": torch.rand(())}


def rows():
    return h5press.HDFDataset("rows.h5", noisy)


def crops(**options):
    return h5press.LazyH5VolumeDataset("volume.h5", patch_size=(2, 2, 2), iter_num=24, **options)


def seen_in(batch):
    if "image" in batch:
        return batch["image"][:, 0, 0, 0, 0].tolist()
    return [[row, round(noise, 6)] for row, noise in zip(batch["id"].tolist(), batch["noise"].tolist())]


def lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.layer, self.make, self.seen = torch.nn.Linear(1, 1), make, []

        def train_dataloader(self):
            return self.make()

        def training_step(self, batch):
            self.seen.append([self.current_epoch, seen_in(batch)])
            return self.layer(torch.ones(1)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(make, checkpoint=None, save=None, use_distributed_sampler=False):
        model, ranks = Model(make), int(os.environ.get("WORLD_SIZE", 1))
        saving = [ModelCheckpoint(save, "{step}", save_top_k=-1, every_n_train_steps=1)] if save else []
        lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_epochs=3,
            logger=False,
            callbacks=saving,
            enable_checkpointing=bool(save),
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=use_distributed_sampler,
        ).fit(model, ckpt_path=checkpoint)
        return model.seen

    found = {}
    for name, make in {
        "rows": lambda: rows().loader(16, True, seed=1),
        "tokens": lambda: rows().loader(shuffle=True, max_tokens=300, seed=1),
        "crops": lambda: crops(seed=1).loader(2),
    }.items():
        whole = fit(make, save=name)
        steps = (2, len(whole) // 3, len(whole) // 3 + 1)
        found[name] = {"whole": whole, "resumed": {step: fit(make, f"{name}/step={step}.ckpt") for step in steps}}
    found["stock crops"] = fit(lambda: DataLoader(crops(seed=1), 2), use_distributed_sampler=True)
    try:
        found["rebuilt"] = fit(lambda: rows().loader(16, True, seed=1), use_distributed_sampler=True)
    except Exception as error:
        found["rebuilt"] = str(error)
    return found


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    imported = (StatefulDataLoader, h5press.HDFDataset, h5press.LazyH5VolumeDataset)
    multiprocessing.set_forkserver_preload([kind.__module__ for kind in imported])  # once, and not in each worker
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")

    def of_rows(workers):
        ds, ranks = h5press.HDFDataset("rows.h5").select(columns="id"), int(os.environ.get("WORLD_SIZE", 1))
        return StatefulDataLoader(ds, 8, sampler=StatefulDistributedSampler(ds, ranks, RANK), num_workers=workers)

    def values(batches):
        return [batch["id"].tolist() if "id" in batch else seen_in(batch) for batch in batches]

    found = {}
    for name, make in {
        "rows": of_rows,
        "crops": lambda workers: StatefulDataLoader(crops(seed=1), 2, num_workers=workers),
    }.items():
        for workers in (0, 2):
            loader = make(workers)
            whole = values(loader) + values(loader) + values(loader)
            loader = make(workers)
            before = values(loader) + values(islice(loader, 3))
            resumed = make(workers)
            resumed.load_state_dict(loader.state_dict())
            found[f"{name} {workers}"] = {"whole": whole, "resumed": before + values(resumed) + values(resumed)}
    return found


def accelerate():
    from accelerate import Accelerator

    accelerator, found = Accelerator(cpu=True), {}
    loader = rows().loader(16, True, seed=1)
    accelerator.register_for_checkpointing(loader)
    found["whole"] = list(map(seen_in, loader))
    found["before"] = list(map(seen_in, islice(loader, 2)))
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    loader.set_epoch(1)
    found["second"] = list(map(seen_in, loader))
    accelerator.load_state("state")
    found["after"] = list(map(seen_in, loader))
    stock = accelerator.prepare(DataLoader(crops(seed=1), 2))
    found["stock crops"] = [[epoch, seen_in(batch)] for epoch in range(2) for batch in stock]
    for name, rebuild in {
        "prepared": accelerator.prepare,
        "skipped": lambda given: accelerator.skip_first_batches(given, 1),
    }.items():
        try:
            found[name] = list(map(seen_in, rebuild(rows().loader(16, True, seed=1))))
        except h5press.H5pressError as error:
            found[name] = str(error)
    return found


def trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def forward(self, id, **_):
            self.seen.append(id.tolist())
            return {"loss": self.layer(torch.ones(1)).sum()}

    class WithOurLoader(Trainer):
        def get_train_dataloader(self):
            return self.train_dataset.loader(16, True, seed=1)

    def train(kind, checkpoint=None):
        options = {"per_device_train_batch_size": 16, "num_train_epochs": 2, "save_steps": 2, "disable_tqdm": True}
        arguments = TrainingArguments(
            kind.__name__, use_cpu=True, report_to=[], ddp_backend="gloo" if "RANK" in os.environ else None, **options
        )
        model = Model()
        kind(model, arguments, train_dataset=h5press.HDFDataset("rows.h5").select(columns="id")).train(checkpoint)
        return model.seen

    found = {}
    for kind in (Trainer, WithOurLoader):
        found[kind.__name__] = {"whole": train(kind)}
        try:
            found[kind.__name__]["resumed"] = train(kind, f"{kind.__name__}/checkpoint-2")
        except h5press.H5pressError as error:
            found[kind.__name__]["resumed"] = str(error)
    return found


def groups():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(RANK)
    across = [torch.distributed.new_group(ranks) for ranks in ([0, 2], [1, 3])][RANK % 2]
    loader = rows().loader(16, True, distributed=across)
    return {
        "rows": list(map(seen_in, loader)),
        "crops": list(map(seen_in, crops().loader(2, distributed=across, seed=None))),
    }


if __name__ == "__main__":
    result = globals()[sys.argv[1]]()
    with open(f"rank{RANK}.json", "w") as file:
        json.dump(result, file)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
