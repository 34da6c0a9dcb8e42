"""One file per operation: its checks, its primitive, its rules and its plain-JAX form."""
