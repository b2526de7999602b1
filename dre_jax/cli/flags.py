"""Every command's flags. One that several commands have is defined once."""

from pathlib import Path
from typing import Any

Flags = dict[str, dict[str, Any]]


def _valued(metavar: str, text: str, **options: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, **options}


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


_MODULE = {"--module": _valued("FILE.py:NAME", "the backbone, if it is your own")}
_MODEL = {"model": _valued("MODEL", "a run folder or model file"), **_MODULE}
_RUN = {"run": _valued("RUN", "the run's folder"), **_MODULE}
_INPUTS = {"inputs": _valued("INPUT", "images, folders, CSV or .npy files", nargs="+")}
_MOVED = {"--data": _valued("PATH", "the run's data, if it has moved")}
_TARGET = {"--target": _valued("NAME", "only this one of several targets")}
_SKIP = {"--skip-unreadable": _switch("leave out damaged images")}
_CONFIG = {
    "--config": _valued(
        "FILE_OR_PRESET", "such as digits or cifar10; default: photos, or auto for small images"
    )
}
_READING = (
    _CONFIG
    | _SKIP
    | {"--corrections": _valued("CSV", "an audit.csv to act on; may be repeated", action="append")}
)
_DATA = "a folder of class folders, a CSV, an .npz, or a set's name"
_RULE = {
    "--catch": _valued(
        "CLASS=0.95", "flag enough images to catch this share of the class", action="append"
    ),
    "--costs --cost": _valued(
        "CLASS=20",
        "answer at the least expected cost, if missing the class costs this and other mistakes 1; "
        "TRUTH:ANSWER=20 prices one confusion",
        action="append",
    ),
    "--risk": _valued("SHARE", "flag as unsure so that the rest err this often", type=float),
    "--guarantee": _valued(
        "SHARE",
        "make --risk and --catch bounds that hold with this confidence, such as 0.9",
        type=float,
    ),
}
# These also take --config.FIELD=VALUE.
WITH_FIELDS = ("label", "audit", "train", "evaluate", "calibrate", "distill", "compare")
FLAGS: dict[str, Flags] = {
    "label": {
        "data": _valued("PATH", "a folder or table of photos", type=Path),
        "--port": _valued("N", "default: any free one", type=int, default=0),
        "--workdir": _valued(
            "DIR", "for its numbered runs; default: runs/NAME_labelled", type=Path
        ),
        "--no-browser": _switch("only print the address"),
        **_CONFIG,
    },
    "audit": {
        "--data": _valued("PATH", _DATA, required=True),
        "--out": _valued("DIR", "for audit.html and audit.csv", type=Path, required=True),
        **_READING,
    },
    "train": {
        "--data": _valued("PATH", _DATA),
        "--workdir": _valued("DIR", "default: runs/NAME_OF_THE_CONFIG"),
        **_READING,
        "--verbose": _switch("also print the tables of metrics"),
        **_RULE,
        "--distributed": _switch("one run in several processes, under Slurm or Open MPI"),
        "--coordinator": _valued("HOST:PORT", "elsewhere: where process 0 listens"),
        "--processes": _valued("N", "how many processes there are", type=int),
        "--process-id": _valued("I", "this one, from 0", type=int),
    },
    "finish": _RUN | _MOVED,
    "evaluate": {
        **_RUN,
        "--data": _valued("NAME_OR_PATH", "labelled data; default: the run's test split"),
        "--shift": _valued(
            "NAME_OR_PATH", "synthetic, cifar10_c, cifar100_c, or a folder like theirs"
        ),
        "--open-set": _valued("NAME_OR_PATH", "images of classes the model lacks"),
        "--open-set-classes": _valued("A,B", "use only these classes of the open set", default=""),
        "--open-set-share": _valued(
            "SHARE", "so many unknown images for each test image", type=float
        ),
        "--bins": _valued("N", "of the ECE; default: the run's"),
        "--test-size": _valued("N", "use only this many examples of each set"),
        "--data-dir": _valued("DIR", "where named sets live"),
        **_SKIP,
    },
    "calibrate": {
        "predictions": _valued(
            "MODEL_OR_PREDICTIONS",
            "with --data, a run folder or model file. Else an .npz of logits (or probs) and "
            "labels, and optionally val_logits (or val_probs), val_labels and class_names; or a "
            "CSV with a label and a column for each class",
            type=Path,
        ),
        **_MODULE,
        "--data": _valued("PATH", "labelled images from where it is used"),
        "--out": _valued("PATH", "a new folder, or with --data a .safetensors file", type=Path),
        "--bins": _valued("N", "of the ECE (default: 15)"),
        "--pooling": _valued("P", "logit_mean, prob_mean (the default), median or trimmed_mean"),
        "--order": _valued(
            "O", "pool, calibrate_then_pool, joint or pool_then_calibrate (the default)"
        ),
        "--calibrator": _valued("C", "ts (the default), shrunk_ts, ets, irova or irova_ts"),
        "--coverage": _valued("SHARE", "of the conformal sets (default: 0.9)"),
        "--discount-wrong-labels": _switch(
            "give the probabilities of the true class, if some labels are wrong at random"
        ),
        **_RULE,
    },
    "predict": {
        **_MODEL,
        **_INPUTS,
        "--out": _valued("FILE.csv", "default: print a table", type=Path),
        **_TARGET,
        "--engine": _valued("NAME", "auto, xla or sparse", default="auto"),
        "--group-by": _valued(
            "COLUMN_OR_PATTERN",
            "one answer for each subject: a column of the CSV, or a regular expression for the "
            "paths",
        ),
        "--probs": _switch("add every class's probability"),
        "--set": _switch("add the conformal set of classes"),
        "--disagreement": _switch("add the share of member pairs that disagree"),
        "--unknown": _switch("refuse a model that cannot mark unknown images"),
        **_RULE,
        "--coverage": _valued("SHARE", "flag as unsure all but this share", type=float),
        "--set-kind": {
            "choices": ("threshold", "by_class"),
            "help": "add the smallest sets, or those that cover each class",
        },
        "--class-shares": _valued(
            "A=0.9,B=0.1", "how common each class is among the inputs, or 'estimate'"
        ),
        **_SKIP,
    },
    "explain": _MODEL
    | _INPUTS
    | _MOVED
    | {"--out": _valued("DIR", "for explain.html", type=Path, required=True)},
    "export": {
        "source": _MODEL["model"] | {"type": Path},
        **_MODULE,
        "--onnx": _valued("FILE", "an ONNX file to write", type=Path),
        "--web": _valued("DIR", "a site that predicts in the browser", type=Path),
        "--model": _valued("FILE", "a model file to write"),
        "--small": _switch("one merged member, in 8 bits"),
        "--data": _valued("PATH", "photos for --small; default: the run's"),
        **_TARGET,
        "--class-shares": _valued("A=0.9,B=0.1", "how common each class will be"),
        **_RULE,
    },
    "serve": {
        **_MODEL,
        "--port": _valued("N", "default: 8000; 0 is any free one", type=int, default=8000),
        "--host": _valued(
            "ADDRESS", "default: this machine alone; 0.0.0.0 is everyone", default="127.0.0.1"
        ),
        "--token": _valued(
            "TOKEN",
            "that requests must give; default: $DRE_TOKEN, or beyond this machine a random one",
        ),
        "--public": _switch("need no token, and answer under any name"),
        **_RULE,
    },
    "distill": _RUN | {"--workdir": _valued("DIR", "the student's run folder", required=True)},
    "compare": {
        "runs": _valued("RUN", "two finished runs, A and B", type=Path, nargs="*"),
        "--data": _valued("PATH", "labelled images; default: B's test split"),
        **_MODULE,
        "--out": _valued("FILE.html", "default: in B's folder", type=Path),
        "--config": _valued("STUDY", "a study's file or name"),
        "--workdir": _valued("DIR", "default: runs/NAME_OF_THE_STUDY", type=Path),
        "--small": _switch("the study's version for a CPU"),
        "--plan": _switch("only list the runs and their size"),
        "--index": _valued("N", "only do this run of the plan", type=int),
    },
}
