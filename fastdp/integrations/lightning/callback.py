"""A callback that makes an ordinary `LightningModule` train with DP-SGD."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fastdp._distributed.ddp import unwrapped
from fastdp._engine.clip_functions import Bounds
from fastdp.errors import FastDPError
from fastdp.integrations.coupling_check import CouplingCheck
from fastdp.integrations.lightning import _compat
from fastdp.integrations.lightning.refusals import check_fit, check_loader, refusal
from fastdp.integrations.private_run import PrivateRun
from fastdp.integrations.shadowing import shadowed
from fastdp.integrations.trainer_loader import PartLoader
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.draws import Draw
from fastdp.privacy.loader import checked_batches, settings_of
from fastdp.privacy.statement import PrivacyStatement
from fastdp.privacy.units import PrivacyUnit

# The attribute in which a trainer keeps the run of its latest callback.
_RUN = "_fastdp_run"


def _step_as_forward(module: LightningModule, *args: Any, **kwargs: Any) -> Any:
    """Runs `training_step` inside a call of the module, which is what the clipper watches."""
    with contextlib.ExitStack() as redirection:

        def forward(*args: Any, **kwargs: Any) -> Any:
            redirection.close()  # The step may call the real forward.
            return module.training_step(*args, **kwargs)

        redirection.enter_context(shadowed(module, "forward", forward))
        return module(*args, **kwargs)


def _loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def _trial_losses(trainer: Trainer, is_mean: bool, batch: Any, rows: int) -> Tensor:
    """What `training_step` gives for a batch that is not trained on, and logs nothing."""
    module = trainer.lightning_module
    arguments = _compat.step_arguments(trainer, batch)
    silenced = shadowed(module, "log", lambda *_, **__: None)
    with silenced, trainer.precision_plugin.train_step_context():
        loss = _loss_in(module.training_step(*arguments))
    if not isinstance(loss, Tensor):
        raise TypeError("training_step returned no loss")
    return loss * rows if is_mean and not loss.dim() else loss


class DPCallback(Callback):
    """Samples Poisson batches, clips each record's gradient, adds noise and accounts for ε.

    A step draws each record with one probability, `sample_rate`, and divides the sum by
    `batch_size * accumulate_grad_batches * world_size`. At the default rate, it draws at most that
    many on average. `training_step` returns one loss per record, or a plain mean of them. The
    weights are (ε, δ)-private for adding or removing one record. What the module logs is not
    private.

    Args:
        target_delta: δ, for the target and for the ε in the logs.
        target_epsilon: The noise is chosen so that the last step ends just under it.
        noise_multiplier: σ, instead of a target.
        max_grad_norm: The bound on each record's gradient.
        sample_rate: By default, one over the steps in an ordinary epoch.
        accountant: "pld" or "rdp".
        adaptive: How the bound moves under `clipping="adaptive"`.
        clipper_options: For `fastdp.Clipper`, such as `clipping`, `schedule` and `loss_scale`.
        privacy_unit: Makes the records with one id a unit: the name of their column, or the id of
            each record. Batch sizes then count units, and each is drawn and clipped whole.
        max_records_per_unit: A unit with more gives each draw a random choice of that many.
        noise_correlation: λ of correlated noise, which is experimental. With `target_epsilon`,
            "auto" picks it and `sampling_period`, or none if it does not pay.
        sampling_period: The number of groups that correlated noise draws from in turn.
        max_batch_size: Cuts each draw to that many units. ε then treats their number as public.

    Raises:
        FastDPError: From `fit`, for a set-up under which the guarantee would not hold.
        ValueError: Unless exactly one of `target_epsilon` and `noise_multiplier` is given.

    Example:
        >>> import lightning
        >>> from fastdp.integrations.lightning import DPCallback
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nn.Linear(4, 1)
        ...     def training_step(self, x):
        ...         return self.layer(x).square().sum(1)  # One loss for each record.
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters())
        >>> privacy = DPCallback(target_epsilon=8.0, target_delta=1e-5)
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=[privacy], barebones=True)
        >>> trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8))
        >>> 7.9 < privacy.epsilon <= 8.0
        True
    """

    def __init__(
        self,
        *,
        target_delta: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        max_grad_norm: Bounds = 1.0,
        sample_rate: float | None = None,
        accountant: str = "pld",
        adaptive: AdaptiveBound | None = None,
        clipper_options: Mapping[str, Any] | None = None,
        privacy_unit: PrivacyUnit | None = None,
        max_records_per_unit: int | None = None,
        noise_correlation: float | str = 0.0,
        sampling_period: int | None = None,
        max_batch_size: int | None = None,
    ) -> None:
        self._run = PrivateRun(
            target_epsilon=target_epsilon,
            noise_multiplier=noise_multiplier,
            target_delta=target_delta,
            max_grad_norm=max_grad_norm,
            sample_rate=sample_rate,
            accountant=accountant,
            adaptive=adaptive,
            clipper_options=clipper_options,
            privacy_unit=privacy_unit,
            max_records_per_unit=max_records_per_unit,
            noise_correlation=noise_correlation,
            sampling_period=sampling_period,
            max_batch_size=max_batch_size,
        )
        # Undoes all that one fit has changed.
        self._changes = contextlib.ExitStack()
        self._loader: PartLoader | None = None
        self._coupling: CouplingCheck | None = None
        # From `training_step`, before Lightning divides it by `accumulate_grad_batches`.
        self._loss: Tensor | None = None

    @property
    def epsilon(self) -> float:
        """ε so far at `target_delta`, with the steps of any checkpoint that was resumed."""
        return self._run.epsilon

    @property
    def noise_multiplier(self) -> float | None:
        """σ. Under `target_epsilon` it is None until training starts."""
        return self._run.noise_multiplier

    @property
    def accountant(self) -> Accountant:
        return self._run.accountant

    def privacy_statement(self) -> PrivacyStatement:
        """The guarantee so far: `str()` gives it as text, and `to_json()` as JSON."""
        return self._run.statement("lightning")

    @property
    def state_key(self) -> str:
        """The key in a checkpoint. It is the same for a subclass, which so finds the budget."""
        return "fastdp"

    def state_dict(self) -> dict[str, Any]:
        return self._run.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._run.load_state_dict(state_dict)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and self.state_key not in checkpoint["callbacks"]:
            raise refusal(
                "a checkpoint that holds no budget: it is not from private training, and its ε is "
                "unknown. To start from weights that are public, load them into the module instead"
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # `configure_callbacks` makes a new callback for each fit, validation, test and prediction.
        earlier = vars(trainer).get(_RUN, self._run)
        if earlier is not self._run:
            self._run.load_state_dict(earlier.state_dict())
        vars(trainer)[_RUN] = self._run
        if stage != "fit":
            return
        check_fit(trainer, pl_module)
        # All three are in place before anything can train, and refuse to until it is private.
        source = _compat.train_data_source(trainer)
        for owner, name, replacement in (
            (source, "dataloader", functools.partial(self._poisson, trainer, source.dataloader)),
            (trainer.strategy, "training_step", functools.partial(self._training_step, trainer)),
            (trainer.precision_plugin, "backward", self._backward),
        ):
            self._changes.enter_context(shadowed(owner, name, replacement))
        self._changes.callback(self._run.stop)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Makes the optimizer private, now that the loader exists and checkpoints are loaded."""
        check_fit(trainer, pl_module)
        loader = self._loader_in_use(trainer)
        if trainer.num_training_batches % loader.accumulation:
            raise refusal(
                f"epochs cut to {trainer.num_training_batches} batches, which ends them within a "
                f"step. Make limit_train_batches a multiple of {loader.accumulation}"
            )
        optimizers = [one for one in trainer.optimizers if not _compat.is_placeholder(one)]
        if len(optimizers) != 1:
            raise refusal(f"{len(optimizers)} optimizers. Return one from configure_optimizers")
        planned = trainer.estimated_stepping_batches
        wrapper = trainer.strategy.model
        model = wrapper if unwrapped(wrapper) is pl_module else pl_module
        losses_fn = functools.partial(_trial_losses, trainer, self._run.loss_reduction == "mean")
        self._coupling = CouplingCheck(pl_module, loader, losses_fn)
        trainer.optimizers = [
            self._run.start(model, optimizers[0], loader, trainer.global_step, planned)
        ]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Computing ε takes longer than many steps do.
        stepped = self._loader_in_use(trainer).part.ends_draw
        if stepped and trainer.loggers and _compat.should_log(trainer):
            self._log_epsilon(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_epsilon(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._changes.close()
            self._loader = self._loss = self._coupling = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _log_epsilon(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.barebones:
            # Every rank has the same value, which a mean over ranks or batches leaves as it is.
            module.log("epsilon", self.epsilon, prog_bar=True, batch_size=1, sync_dist=True)

    def _poisson(self, trainer: Trainer, ordinary_loader: Any) -> PartLoader:
        loader, accumulation = ordinary_loader(), trainer.accumulate_grad_batches
        check_loader(loader)
        _compat.seed_workers(loader, trainer.global_rank)
        progress = trainer.fit_loop.epoch_loop.batch_progress

        def split(number: int, draw: Draw) -> list[int]:
            # A checkpoint from within a step leaves fewer batches until Lightning's next one.
            done = progress.current.ready % accumulation if number == 0 else 0
            return draw.in_parts(accumulation - done)

        self._loader = PartLoader(
            loader.dataset,
            checked_batches(loader).batch_size * accumulation * trainer.world_size,
            accumulation,
            split,
            self._run.sample_rate,
            self._run.units_of(loader.dataset),
            settings_of(loader),
        )
        return self._loader

    def _loader_in_use(self, trainer: Trainer) -> PartLoader:
        loader = self._loader
        if loader is None or loader is not trainer.train_dataloader:
            raise refusal("a training loader that was replaced: ε needs its Poisson batches")
        if trainer.accumulate_grad_batches != loader.accumulation:
            raise refusal("an accumulate_grad_batches that changes during the fit")
        return loader

    def _training_step(self, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        """Gives Lightning the scalar that it expects. DDP's wrapper has no part in the step."""
        part = self._loader_in_use(trainer).part
        if len(trainer.optimizers) != 1 or trainer.optimizers[0] is not self._run.optimizer:
            raise refusal("an optimizer that was replaced during the fit, and adds no noise")
        with trainer.precision_plugin.train_step_context():
            output = _step_as_forward(trainer.lightning_module, *args, **kwargs)
        loss = _loss_in(output)
        if not isinstance(loss, Tensor):
            raise refusal(
                "a training_step that returns no loss, as skipping a batch depends on the data. "
                "Give a record that should not count a loss of zero"
            )
        if loss.dim() and part.rows:
            part.check_losses(len(loss))
        # A stand-in for an empty batch keeps the hooks and the ranks in step, and adds nothing.
        self._loss = loss if part.rows else None
        mean = loss.detach().mean()
        return {**output, "loss": mean} if isinstance(output, Mapping) else mean

    def _backward(self, *_: Any, **__: Any) -> None:
        loss, self._loss = self._loss, None
        if loss is None:
            return
        if loss.dim():
            self._run.clipper.backward(loss)
        else:
            try:
                loss.backward()
            except FastDPError as error:
                raise FastDPError(
                    f"{error} Under Lightning, training_step may return the losses [B] themselves."
                ) from error
        assert self._coupling is not None
        assert self._loader is not None
        self._coupling.after_backward(self._loader.part)
