"""From logits to the figures of results.json."""
