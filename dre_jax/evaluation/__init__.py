"""From logits to the metrics of results.json."""
