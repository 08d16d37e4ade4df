"""The bridge from ``python -m monai.bundle run`` to hybridseg's commands.

MONAI tells a config neither its own path nor which flags were typed, ignores flags that nothing
uses, and shows every error as a traceback. A command therefore takes the running workflow's config
from the call stack, checks it, and builds its components with a parser of its own.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import monai.bundle
from monai.bundle import ConfigParser, ConfigWorkflow, update_kwargs
from monai.utils import ensure_tuple

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.overrides import Overrides, get_flag_texts
from hybridseg.config.resolution import resolve_config
from hybridseg.config.weights_check import require_matching_weights
from hybridseg.errors import UserError, suggest_match
from hybridseg.runs.layout import CONFIG_FILES
from hybridseg.workflows.terminal import escape_unencodable_output, exit_on_user_error, log_errors

PROCESS_GROUP = "process_group"  # The key of multi_gpu_train.json.


def bundle_root() -> str:
    """Return the directory of the bundle whose config is running. Stored runs use this name."""
    return str(_inspect_runner()[0].config_root_path.resolve().parent)


def check_id() -> None:
    """Refuse an id that the config lacks, before MONAI does so with a traceback."""
    workflow, _ = _inspect_runner()
    with _report_errors():
        if (run_id := str(workflow.run_id)) in workflow.parser:
            return
        if run_id in CONFIG_FILES:
            path = workflow.config_root_path / CONFIG_FILES[run_id]
            raise UserError(f"'run {run_id}' needs --config_file {path}.")
        raise UserError(f"The config has no id '{run_id}'.{suggest_match(run_id, CONFIG_FILES)}")


def run_command(name: str, command: Callable[[Config], Any]) -> Any:
    """Call ``command`` with the resolved config of the running workflow."""
    workflow, arguments = _inspect_runner()
    escape_unencodable_output()  # A bundle's logging.conf writes to stdout in a program too.
    with _report_errors():
        directory = workflow.config_root_path.resolve()
        texts = get_flag_texts(sys.argv[1:]) if _is_command_line() else {}
        metadata = ConfigParser.load_config_files(workflow.meta_file or {})
        overlays = _read_overlays(arguments, directory)
        overrides = Overrides(arguments.get("override", {}), texts, overlays, metadata)
        running = dict(workflow.parser.get())
        group = running.pop(PROCESS_GROUP, {})
        if unknown := group.keys() - inspect.signature(ranks.init_process_group).parameters.keys():
            raise UserError(f"{PROCESS_GROUP} has no key {min(unknown)}.")
        ranks.init_process_group(**group)
        config = resolve_config(running, directory / CONFIG_FILES[name], overrides)
        if name != "training":
            require_matching_weights(config)
        return command(config)


def _inspect_runner() -> tuple[ConfigWorkflow, Mapping[str, Any]]:
    """Return the running workflow, and the arguments of ``monai.bundle.run`` if that called it."""
    frame, workflow = inspect.currentframe(), None
    while frame is not None and frame.f_code is not monai.bundle.run.__code__:
        if workflow is None and isinstance(frame.f_locals.get("self"), ConfigWorkflow):
            workflow = frame.f_locals["self"]
        frame = frame.f_back
    if workflow is None:
        raise UserError("Outside MONAI's runner, set bundle_root to the bundle's folder.")
    return workflow, dict(frame.f_locals) if frame else {}


def _read_overlays(arguments: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the entries of the user's config files, as MONAI keeps only their merged result."""
    from_file = update_kwargs(arguments.get("args_file"))
    own_paths = {directory / name for name in CONFIG_FILES.values()}
    overlays: dict[str, Any] = {}
    for path in ensure_tuple(arguments.get("config_file") or from_file.get("config_file", ())):
        if Path(path).resolve() not in own_paths:
            overlays |= ConfigParser.load_config_file(path)
    return overlays | from_file


def _is_command_line() -> bool:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name == "monai.bundle.__main__"


@contextmanager
def _report_errors() -> Iterator[None]:
    """A program gets the exception itself."""
    with exit_on_user_error() if _is_command_line() else nullcontext(), log_errors():
        yield
