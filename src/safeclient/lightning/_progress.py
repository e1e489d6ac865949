"""A checkpoint's counts of epochs and batches, made to say what its `Loader`'s state says.

Lightning resumes correctly from within an epoch and from before one. From after an epoch's last
batch it miscounts the next epoch or passes it empty. From a run that was stopped, it takes the
unfinished epoch for finished. So each checkpoint is turned into one of the first two kinds.
"""

from typing import Any

from safeclient.torch._loader.state import is_state

_STAGES = "ready", "started", "processed", "completed"
_LOADERS = "combined_loader"


def put_state(checkpoint: dict[str, Any], state: dict[str, Any] | None) -> None:
    if "loops" in checkpoint:
        checkpoint["loops"]["fit_loop"]["state_dict"][_LOADERS] = [state] if state else []


def align_with_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the state to go on from, if that is within an epoch."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states = loop.get("state_dict", {}).get(_LOADERS, [])
    if len(states) != 1 or not is_state(states[0]):
        return None
    state: dict[str, Any] = states[0]
    epoch, batches = state["epoch"], loop["epoch_loop.batch_progress"]
    has_begun = any(state["positions"])
    is_trained = batches["current"]["processed"] == batches["current"]["ready"]
    is_over = has_begun and batches["is_last_batch"] and is_trained
    batches["is_last_batch"] = False
    # A validation that was interrupted begins again, as its loader does.
    loop["epoch_loop.val_loop.batch_progress"]["current"] = dict.fromkeys(_STAGES, 0)
    if has_begun and not is_over:
        _count_epochs(loop, begun=epoch + 1, ended=epoch)
        return state

    if is_over and loop["epoch_progress"]["current"]["processed"] == epoch:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # the loggers' step
    _count_epochs(loop, begun=epoch + is_over, ended=epoch + is_over)
    batches["current"] = dict.fromkeys(_STAGES, 0)
    batches["total"] = dict.fromkeys(_STAGES, batches["total"]["processed"])
    put_state(checkpoint, None)
    return None


def _count_epochs(loop: dict[str, Any], begun: int, ended: int) -> None:
    for kind in "total", "current":
        loop["epoch_progress"][kind] = dict(zip(_STAGES, [begun, begun, ended, ended], strict=True))
