def show_results(results):
    for k,v in [*enumerate(results["test"]["members"]),*results["methods"].items()]: print(k,[round(v[n],4) for n in ("accuracy","ece","nll")])
