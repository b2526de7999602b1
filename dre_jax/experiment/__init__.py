"""The jobs that tie the other layers together."""
