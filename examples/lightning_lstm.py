"""Train the LSTM language model that Lightning ships as a demo. One callback is midrun's.

python examples/lightning_lstm.py runs/lstm
python examples/kill_and_resume.py examples/lightning_lstm.py

The model carries its hidden state from batch to batch in an attribute that no `state_dict` has.
"""

import argparse
import contextlib
import hashlib
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import lightning
from lightning.pytorch.demos import LightningLSTM, SimpleLSTM

import midrun


class Progress(lightning.Callback):
    has_begun = False

    def on_train_batch_start(self, trainer, *_):
        if not Progress.has_begun:
            Progress.has_begun = True
            print(f"starting after step {trainer.global_step}", flush=True)

    def on_train_batch_end(self, trainer, model, outputs, *_):
        print(f"step {trainer.global_step}  loss {outputs['loss']:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    folder = Path(parser.parse_args().run).resolve()

    lightning.seed_everything(0, verbose=False)
    model = LightningLSTM(vocab_size=256)
    model.model = SimpleLSTM(256, ninp=64, nhid=64, nlayers=2)  # small enough for a CPU
    trainer = lightning.Trainer(
        max_epochs=2,
        gradient_clip_val=0.25,
        callbacks=[midrun.lightning.Checkpoint(folder, every=10, unit="step", keep=2), Progress()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    # The demo reads data/wikitext-2.txt. The letters of Python's documentation stand in for that download.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        letters = "".join("".join(topics.values()).split())[: 50 * 20 * 35 + 35]
        Path("data").mkdir()
        Path("data/wikitext-2.txt").write_text(" ".join(letters), encoding="utf-8")
        trainer.fit(model)

    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    print(f"weights sha256 {digest.hexdigest()}")


if __name__ == "__main__":
    main()
