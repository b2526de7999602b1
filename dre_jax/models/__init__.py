"""Plain Flax backbones, and the wrapper through which the package calls any of them."""
