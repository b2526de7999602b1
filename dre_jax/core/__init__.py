"""The robust loss, masks and the functional ensemble. It needs only JAX and Optax."""
