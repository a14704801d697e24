"""JAX functions, with gradients. Imported only once a function has returned a JAX array."""
