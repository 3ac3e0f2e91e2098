"""A copy of the user's module tree in which whole modules and functions run on our kernels."""
