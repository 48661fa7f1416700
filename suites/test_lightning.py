"""A Lightning module trains through ORTModule, and equals the plain one."""

import lightning
import pytest
from harness import toy
from harness.proof import ort_runs
from lightning.pytorch.plugins.environments import LightningEnvironment
from onnxruntime.training.ortmodule import ORTModule
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

EPOCHS = 2


class Regression(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def on_train_epoch_start(self):
        # After validation Lightning sets each submodule's flag directly, which leaves ORTModule evaluating.
        self.network.train()

    def training_step(self, batch):
        inputs, targets = batch
        return mse_loss(self.network(inputs), targets)

    def validation_step(self, batch):
        self.log("validation_loss", self.training_step(batch))

    def configure_optimizers(self):
        return toy.adam(self)


def fit(network, device):
    """Train the network, and return its last validation loss."""
    *data, unseen = toy.batches("cpu")
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        plugins=[LightningEnvironment()],  # or Lightning starts MPI, and reads Slurm's variables, to look for a cluster
        max_epochs=EPOCHS,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regression(network), DataLoader(data, batch_size=None), DataLoader([unseen], batch_size=None))
    return trainer.callback_metrics["validation_loss"]


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")  # tuning hints
def test_equals_the_plain_module(device):
    model = toy.network(device)
    reference = toy.network(device)

    with ort_runs(EPOCHS * (toy.STEPS - 1), evaluations=EPOCHS):
        loss = fit(ORTModule(model), device)

    toy.assert_close(loss, fit(reference, device))
    toy.assert_same_weights(model, reference)
