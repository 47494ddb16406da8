"""The models that `compiled` times, each as a user of NumPy, PyTorch or JAX would write it."""
