"""`finish`: a usable model from a run that was stopped."""

from pathlib import Path
from typing import Any

from dre_jax import terminal, xla
from dre_jax.errors import UserError
from dre_jax.files import PathLike
from dre_jax.inference.ensemble import Ensemble
from dre_jax.models.adapters import OwnModule
from dre_jax.report.console import show_results
from dre_jax.runs import outputs
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.planning.own_code import OwnCode
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import Requested
from dre_jax.training import checkpoints


@xla.in_32_bits
def finish(run: PathLike, *, data: Any = None, module: OwnModule | None = None) -> Ensemble:
    """Calibrate, evaluate and save a stopped run at its last checkpoint, without training.

    The checkpoint stays, so the run's own command can still take it to its end.

    Args:
        run: The run folder.
        data: The run's data, if it came from memory or has moved.
        module: The Flax module, if the run was trained on your own.
    """
    folder = RunFolder(Path(run).expanduser())
    if not folder.config.exists():
        raise UserError(f"{run} is not the folder of a run.")
    is_trained = folder.is_trained_in_full() and not folder.lost_stage()
    if is_trained and not folder.stale_stage():
        terminal.say(f"{folder.path} is finished already. It is left as it is.")
        return folder.read_model(module)
    if module is None and folder.read_fingerprints()["module"]:
        raise UserError(f"{run} has your own Flax module: call dre_jax.finish(run, module=...).")
    with folder.locked():
        plan = make_plan(
            Requested(folder.read_config(), frozenset()), data, OwnCode(module), begun=folder
        )
        folder.check_same_code({"module": plan.fingerprints["module"]}, plan.trainer.network)
        if is_trained:
            outputs.redo(plan, folder, str(folder.stale_stage()))
            ensemble = folder.read_model(module)
        else:
            like = checkpoints.without_optimizer(plan.trainer.state_shapes)
            if (state := checkpoints.restore(folder.checkpoints, like)) is None:
                raise UserError(
                    f"{run} stopped before its first checkpoint. Run its command again."
                )
            ensemble = outputs.finalize(plan, state, folder.read_epochs(), folder)
    assert ensemble.results is not None
    show_results(ensemble.results, folder.path, plan.config.eval.verbose)
    return ensemble
