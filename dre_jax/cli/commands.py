"""One thin function a command. Each imports its job only when it runs, to start quickly."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import dre_jax
from dre_jax import hosts, terminal
from dre_jax.cli.tuning import cache_compilations, keep_freed_memory, tune_for_training
from dre_jax.errors import UserError, byte_size
from dre_jax.files import PathLike


def label(options: Namespace) -> None:
    """Label photos in a local page, which asks for those that teach most."""
    cache_compilations()
    from dre_jax.apps.labelling import server

    source = options.data.expanduser()
    workdir = options.workdir or Path("runs", f"{source.resolve().stem}_labelled")
    server.label(
        source,
        _fields(options),
        options.port,
        workdir,
        sys.stdout.isatty() and not options.no_browser,
    )


def audit(options: Namespace) -> None:
    """Find duplicates, doubtful labels, outliers and rare classes in a data set."""
    tune_for_training()
    dre_jax.audit(options.data, options.out, config=_fields(options))
    _point_to(options.out, "audit.html")


def train(options: Namespace) -> None:
    """Train an ensemble, or resume training it."""
    place = (options.coordinator, options.processes, options.process_id)
    is_one_process = not options.distributed and place == (None, None, None)
    tune_for_training(is_one_process)
    if not is_one_process:
        hosts.join(*place)
        if not hosts.is_first():
            terminal.silence()
    fields = _fields(options) | {f"eval.{name}": value for name, value in _rule(options).items()}
    fields |= {} if options.data is None else {"data.name": options.data}
    fields |= {"eval.verbose": True} if options.verbose else {}
    named = Path(options.config or fields.get("data.name", "digits").replace(":", "_")).resolve()
    workdir = options.workdir or Path("runs", named.name if named.is_dir() else named.stem)
    dre_jax.fit(fields, workdir)
    _point_to(workdir)


def finish(options: Namespace) -> None:
    """Make a model from a stopped run, without training on."""
    dre_jax.finish(options.run, data=options.data, module=options.module)
    _point_to(options.run)


def evaluate(options: Namespace) -> None:
    """Evaluate a finished run on new data, under shift, or on unknown classes."""
    classes = [name.strip() for name in options.open_set_classes.split(",") if name.strip()]
    arguments: Any = {
        name: value for name, value in vars(options).items() if name not in ("command", "fields")
    }
    dre_jax.evaluate(**arguments | {"open_set_classes": classes}, config=options.fields)
    _point_to(options.run)


def calibrate(options: Namespace) -> None:
    """Calibrate a model again on labelled images, or pool and calibrate any ensemble's logits."""
    from dre_jax.apps import calibrate as job
    from dre_jax.config.fields import checked

    names = ("bins", "pooling", "order", "calibrator", "coverage")
    given = {
        name: checked(f"eval.{name}", getattr(options, name))
        for name in names
        if getattr(options, name) is not None
    }
    given |= {"wrong_labels": "discount"} if options.discount_wrong_labels else {}
    bins = given.pop("bins", 15)
    if options.data:
        cache_compilations()
        rule = _rule(options)
        path = job.recalibrate(
            options.predictions,
            options.data,
            options.out,
            given,
            rule,
            options.fields,
            options.module,
        )
        terminal.say(f"Wrote {path}")
    elif options.fields:
        raise UserError("Without --data, calibrate takes no --config.FIELD flags.")
    elif options.out is None:
        raise UserError("Give --out DIR for the results, or --data PATH to calibrate a model.")
    else:
        keep_freed_memory()
        job.calibrate(
            options.predictions,
            options.out,
            _rule(options),
            bins,
            given.pop("order", None),
            **given,
        )


def predict(options: Namespace) -> None:
    """Predict labels and calibrated confidences for images."""
    from dre_jax.apps import predict as job

    cache_compilations()
    options.set |= options.set_kind is not None
    ensemble = dre_jax.load(options.model, engine=options.engine, module=options.module)
    job.predict(
        ensemble.target(options.target) if options.target else ensemble,
        options.inputs,
        options.out,
        [name for name in ("probs", "set", "disagreement", "unknown") if getattr(options, name)],
        options.class_shares,
        options.skip_unreadable,
        options.group_by,
        coverage=options.coverage,
        set_kind=options.set_kind,
        **_rule(options),
    )


def explain(options: Namespace) -> None:
    """Show the regions that decided an answer, and similar training photos."""
    dre_jax.explain(
        options.model, options.inputs, options.out, data=options.data, module=options.module
    )
    _point_to(options.out, "explain.html")


def export(options: Namespace) -> None:
    """Export a trained ensemble to ONNX, as a web site, or as a model file with a rule."""
    if not (options.onnx or options.web or options.model):
        raise UserError("Say what to write: --onnx FILE, --web DIR or --model FILE.")
    if options.data and not options.small:
        raise UserError("--data gives the photos for --small, which is not asked for.")
    from dre_jax.apps.serving.site import export_site, site_files
    from dre_jax.apps.shrink import shrink
    from dre_jax.inference.onnx.export import check_export, outputs_of

    ensemble = dre_jax.load(options.source, module=options.module)
    ensemble = _with_rule(ensemble.target(options.target) if options.target else ensemble, options)
    if options.onnx or options.web:
        check_export(options.onnx)
    if options.web:
        site_files(ensemble, options.web)
    if options.small:
        ensemble = shrink(ensemble, options.source.expanduser(), options.data)
    if options.class_shares:
        ensemble = ensemble.with_class_shares(options.class_shares)
    if options.model:
        ensemble.save(options.model)
        terminal.say(f"Wrote {options.model}")
    if options.onnx:
        dre_jax.export_onnx(ensemble, options.onnx)
        shape = ", ".join(map(str, ensemble.network.preprocess.image_shape))
        others = ", ".join(map(repr, [*outputs_of(ensemble)][1:]))
        terminal.say(
            f"Wrote {options.onnx}, of {byte_size(options.onnx.expanduser().stat().st_size)}: "
            f"'images', uint8 (batch, {shape}), to 'probs', float32 (batch, "
            f"{len(ensemble.class_names)})" + (f", then {others}" if others else "")
        )
    if options.web:
        export_site(ensemble, options.web, options.source.resolve().stem)
        size = byte_size(sum(path.stat().st_size for path in options.web.iterdir()))
        terminal.say(
            f"Wrote {options.web}, of {size}. Put it on any web host, or try it with: python -m "
            f"http.server --bind 127.0.0.1 --directory {options.web}"
        )


def serve(options: Namespace) -> None:
    """Answer over HTTP, with a page for dropping photos."""
    from dre_jax.apps.serving import service

    cache_compilations()
    ensemble = _with_rule(dre_jax.load(options.model, module=options.module), options)
    token = options.token or os.environ.get("DRE_TOKEN")
    service.serve(
        ensemble,
        Path(options.model).resolve().stem,
        options.host,
        options.port,
        token,
        options.public,
    )


def distill(options: Namespace) -> None:
    """Train one sparse network on a finished run's calibrated predictions."""
    tune_for_training()
    dre_jax.distill(options.run, options.workdir, config=options.fields, module=options.module)
    _point_to(options.workdir)


def compare(options: Namespace) -> None:
    """Tell whether run B is better than run A; or run a study of several configs and seeds."""
    is_pair = len(options.runs) == 2 and not options.config
    if not is_pair and (options.runs or options.data or options.out or not options.config):
        raise UserError("Give two runs, as in compare RUN_A RUN_B, or a study with --config.")
    tune_for_training()
    if is_pair:
        from dre_jax.apps.compare import PAGE, compare_runs

        first, second = options.runs
        outline = compare_runs(
            first, second, options.data, options.out, options.module, options.fields
        )
        outline.show(slice(1, None, 3))  # The tables by class.
        outline.show(slice(1))
        terminal.say(f"Pictures: {options.out or second / PAGE}")
        return
    from dre_jax.runs.studies.compare import run_study
    from dre_jax.runs.studies.file import read_study

    study = read_study(options.config, options.small, options.fields)
    run_study(study, options.workdir or Path("runs", study.name), options.index, options.plan)


def _fields(options: Namespace) -> dict[str, Any]:
    from dre_jax.config.fields import given_fields

    reading = {
        f"data.{name}": getattr(options, name, None) for name in ("skip_unreadable", "corrections")
    }
    return (
        given_fields(options.config)
        | options.fields
        | {name: value for name, value in reading.items() if value}
    )


def _rule(options: Namespace) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in ("risk", "catch", "costs", "guarantee")}
    return {n: ",".join(v) if type(v) is list else v for n, v in values.items() if v is not None}


def _with_rule(ensemble: Any, options: Namespace) -> Any:
    return ensemble.with_rule(**_rule(options)) if _rule(options) else ensemble


def _point_to(folder: PathLike, page: str = "report.html") -> None:
    if Path(folder, page).expanduser().exists():
        terminal.say(f"Report: {Path(folder, page)}")
