"""The default recipe beside its rivals. A regime fixes only the data and the length of training."""

import math

import dre_jax

_COMMON = {
    "model.name": "resnet8",
    "model.width": 32,
    "train.validate_every": 0,
}
_SMALL = {"train.epochs": 2, "data.test_size": 1000}
MEMBER_DENSITY = 0.1

# Places in a `bank`.
PLAIN, ROBUST = (0, 1, 2), (0, 3, 4)


def config(small, regime, preset=None, **changes):
    result = dre_jax.get_config(preset)
    result.update_from_flattened_dict(_COMMON | regime | changes | (_SMALL if small else {}))
    return result


def bank(lam):
    """Five members that hold both SNE and DRE, with the paper's lams and their cosine."""
    return {
        "method.name": "dre",
        "method.lams": (math.inf, math.inf, math.inf, lam, 500.0),
        "method.lam_schedule": "cosine",
        "method.density": 5 * MEMBER_DENSITY,
    }


def before_and_after(name, config, **reading):
    return [
        {"name": name, "config": config, "order": "pool", **reading},
        {"name": f"{name}, calibrated", "config": config, **reading},
    ]


def study(small, regime, open_set, lam=10.0):
    rows = []
    for name, method in (("Dense", "dense"), ("Edge-popup, ERK", "edge_popup")):
        rows += before_and_after(name, config(small, regime, **{"method.name": method}))
    for title, allocation in (("uniform", "uniform"), ("ERK", "erk")):
        members = config(small, regime, **bank(lam), **{"method.allocation": allocation})
        rows += before_and_after(f"SNE, {title}", members, members=PLAIN)
        rows += before_and_after(f"DRE, {title}", members, members=ROBUST)
    rows.append({"name": "One plain member, ERK", "config": members, "member": 0, "order": "pool"})

    default = config(small, regime, "auto")
    rows += before_and_after("Default", default)
    robust = {
        "method.name": "dre",
        "method.lams": (lam,),
        "method.first_member": 1,
        "method.density": MEMBER_DENSITY,
    }
    both = [default, config(small, regime, "auto", **robust)]
    rows.append({"name": "Default with one robust member", "configs": both, "members": (0, 2, 3)})
    return {
        "rows": rows,
        "seeds": seeds(small),
        "corrupted": 5000,
        "open_set": open_set,
        "open_set_share": 0.2,
    }


def seeds(small):
    return (0,) if small else (0, 1, 2)
